"""What plugins see: problems, cases, evaluations, coalitions and seeds."""
