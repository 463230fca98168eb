"""What the judge reports: findings, and counts of what it checked."""
