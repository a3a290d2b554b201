"""One settings object for each process, and the declaration of each option. It imports nothing heavy."""
