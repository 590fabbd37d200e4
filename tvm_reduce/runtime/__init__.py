"""Reading arrays, planning, launching and threads, in the user's process."""
