"""The MEGA container: its header, its data, and the objects that it describes."""
