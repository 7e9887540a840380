"""The group and the switch of each tool. The runner enforces them, and the registry explains them."""

TOOL_RIGHTS = {
    **dict.fromkeys(("files_list", "files_read"), ("files", "read_workspace")),
    **dict.fromkeys(("files_write", "files_edit", "files_move", "files_delete"), ("files", "stage_changes")),
    **dict.fromkeys(("memory_save", "memory_read", "memory_forget"), ("memory", "use_tools")),
    "delegate": ("delegation", "use_tools"),
    "setup_complete": ("", "use_tools"),
}
