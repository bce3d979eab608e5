"""Run child processes, schedule compile jobs, and terminate orphaned processes."""
