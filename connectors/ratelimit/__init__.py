"""When a call may go out, and when it goes out again: one path for every service."""
