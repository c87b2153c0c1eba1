"""From stored cells to leaderboards and verdicts."""
