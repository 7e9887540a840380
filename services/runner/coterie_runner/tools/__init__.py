"""The tools that agents can have. To add one, write it beside these, and list it here and in `coterie.tool_rights`."""

from coterie_runner.tools import delegation, files, meetings, memory, writing

TOOLS = {
    tool.offer.name: tool
    for tool in (
        *(files.files_list, files.files_read),
        *(writing.files_write, writing.files_edit, writing.files_move, writing.files_delete),
        *(memory.memory_save, memory.memory_read, memory.memory_forget),
        *(delegation.delegate, delegation.delegation_status, delegation.delegation_cancel),
        *(delegation.delegation_colleagues, delegation.delegation_return, delegation.delegation_fetch),
        *(meetings.meeting_start, meetings.meeting_direct, meetings.meeting_end, meetings.meeting_leave),
        writing.setup_complete,
    )
}
