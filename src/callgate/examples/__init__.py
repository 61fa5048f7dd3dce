"""Five applications to read and copy. `callgate init NAME DIR` makes a working copy of one."""

NAMES = ("support", "shop", "blog", "handbook", "payables")
