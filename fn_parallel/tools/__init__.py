"""Proving a layout right, and knowing its cost, before renting the cluster."""

from fn_parallel.tools.planning.costs import Plan, plan
from fn_parallel.tools.planning.searching import search
from fn_parallel.tools.verifying.passes import Report, verify
from fn_parallel.train.job import Job, Outcome

__all__ = ["Job", "Outcome", "Plan", "Report", "plan", "search", "verify"]
