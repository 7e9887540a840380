"""An organization as files: reads the folder that `apply` sends, and writes the one that `export` receives."""

from coterie.orgfiles.problems import FolderError
from coterie.orgfiles.reader import Folder, read_folder
from coterie.orgfiles.render import agent_file
from coterie.orgfiles.writer import write_folder

__all__ = ["Folder", "FolderError", "agent_file", "read_folder", "write_folder"]
