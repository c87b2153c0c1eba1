"""What is kept on disk: records, a run's folder and the cache."""
