"""All that reads or writes stored state: the format, its checks and its migrations."""
