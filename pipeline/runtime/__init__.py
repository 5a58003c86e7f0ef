"""What every command needs: settings and flags, the machine's limits, and the console."""
