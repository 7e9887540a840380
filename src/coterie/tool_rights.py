"""The group and the switch of each tool. The runner enforces them, and the registry explains them."""

TOOL_RIGHTS = {
    **dict.fromkeys(("files_list", "files_read"), ("files", "read_workspace")),
    **dict.fromkeys(("files_write", "files_edit", "files_move", "files_delete"), ("files", "stage_changes")),
    **dict.fromkeys(("memory_save", "memory_read", "memory_forget"), ("memory", "use_tools")),
    **dict.fromkeys(("delegate", "delegation_status", "delegation_cancel"), ("delegation", "use_tools")),
    **dict.fromkeys(("delegation_colleagues", "delegation_fetch"), ("delegation", "use_tools")),
    "delegation_return": ("files", "read_workspace"),
    "meeting_start": ("meetings", "use_tools"),
    **dict.fromkeys(("meeting_direct", "meeting_end", "meeting_leave"), ("", "use_tools")),
    "setup_complete": ("", "use_tools"),
}
