"""`plan`: whether a job will work, how long it will take and what it will cost."""
