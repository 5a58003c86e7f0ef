"""What is predicted. `task.py` has the protocol, and `known.py` the table of cases."""
