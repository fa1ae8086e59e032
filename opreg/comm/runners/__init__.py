"""The three ways to run a job: on threads, on new processes, or on a launcher's processes."""
