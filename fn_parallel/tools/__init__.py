"""Proving a layout right, and knowing its cost, before renting the cluster."""

from fn_parallel.tools.job import Job, Outcome
from fn_parallel.tools.planning import Plan, plan
from fn_parallel.tools.searching import search
from fn_parallel.tools.verifying import Report, verify

__all__ = ["Job", "Outcome", "Plan", "Report", "plan", "search", "verify"]
