"""Running the program in a contained child process, and what comes back from it."""
