"""What `patch`, `watch` and `reproducible` decide about a call, in whichever framework."""
