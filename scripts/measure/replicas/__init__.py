"""Times replicas that start together, and a rollout before and after heavy churn."""
