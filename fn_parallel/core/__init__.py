"""Meshes, collectives, specs, layouts, trees and random keys. Imports nothing else of ours."""
