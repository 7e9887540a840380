"""The parts of the workspace together. The wiring hands one of these to each host."""

from coterie.storage.audit import AuditLog
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database
from coterie.storage.files import WorkspaceFiles
from coterie_workspace.files import Files
from coterie_workspace.notes import NoteTaker
from coterie_workspace.proposals import Proposals


class Workspace:
    def __init__(self, database: Database, blobs: Blobs, audit: AuditLog) -> None:
        self.database = database
        self.blobs = blobs
        self.audit = audit
        self.rows = WorkspaceFiles(database)
        self.files = Files(blobs, self.rows)
        self.notes = NoteTaker(database, blobs, self.rows)
        self.proposals = Proposals(database, blobs, self.rows, audit)
