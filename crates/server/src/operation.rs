//! What a request can ask for, whatever its protocol, and the role that each thing needs.

use crate::tokens::Role;

#[derive(Debug)]
pub struct Operation {
    /// Labels its metrics, spans and log lines.
    pub name: &'static str,
    /// `None` if anyone may ask.
    pub role: Option<Role>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Carries rows, and reports an outcome when it fails.
    Write,
    /// A read that carries keys.
    Lookup,
    Search,
    Control,
    /// About this process. It is answered under any load, and before the node is up.
    Probe,
}

macro_rules! operations {
    ($($constant:ident $name:literal $role:expr, $kind:ident $(, $method:literal)?;)*) => {
        $(pub const $constant: &Operation = &Operation { name: $name, role: $role, kind: Kind::$kind };)*

        /// The operation of a method of `lockstep.v1.Lockstep`.
        pub fn of_method(method: &str) -> Option<&'static Operation> {
            match method {
                $($($method => Some($constant),)?)*
                _ => None,
            }
        }
    };
}

const READER: Option<Role> = Some(Role::Read);
const WRITER: Option<Role> = Some(Role::Write);
const ADMIN: Option<Role> = Some(Role::Admin);

operations! {
    WRITE "write" WRITER, Write, "Write";
    GET "get" READER, Lookup, "Get";
    CONTAINS "contains" READER, Lookup, "Contains";
    QUERY "query" READER, Search, "Query";
    QUERIES "queries" READER, Search, "Queries";
    AGGREGATE "aggregate" READER, Search, "Aggregate";
    SCAN "scan" READER, Search, "Scan";
    CHANGES "changes" READER, Search, "Changes";
    STREAM_CHANGES "stream_changes" READER, Search, "StreamChanges";
    // A feed can fill the disks with history, as a writer can with rows. A consumer moves its own, so needs no admin.
    SET_FEED "set_feed" WRITER, Control, "SetFeed";
    GET_FEED "get_feed" READER, Control, "GetFeed";
    LIST_FEEDS "list_feeds" READER, Control, "ListFeeds";
    DROP_FEED "drop_feed" WRITER, Control, "DropFeed";
    CREATE_TABLE "create_table" ADMIN, Control, "CreateTable";
    DESCRIBE_TABLE "describe_table" READER, Control, "DescribeTable";
    LIST_TABLES "list_tables" READER, Control, "ListTables";
    ALTER_TABLE "alter_table" ADMIN, Control, "AlterTable";
    DROP_TABLE "drop_table" ADMIN, Control, "DropTable";
    CLONE_TABLE "clone_table" ADMIN, Control, "CloneTable";
    RENAME_TABLE "rename_table" ADMIN, Control, "RenameTable";
    SET_ALIAS "set_alias" ADMIN, Control, "SetAlias";
    DROP_ALIAS "drop_alias" ADMIN, Control, "DropAlias";
    FLUSH "flush" ADMIN, Control, "Flush";
    COMPACT "compact" ADMIN, Control, "Compact";
    VERIFY "verify" ADMIN, Control, "Verify";
    CREATE_SNAPSHOT "create_snapshot" ADMIN, Control, "CreateSnapshot";
    LIST_SNAPSHOTS "list_snapshots" READER, Control, "ListSnapshots";
    DROP_SNAPSHOT "drop_snapshot" ADMIN, Control, "DropSnapshot";
    DESCRIBE_CLUSTER "describe_cluster" READER, Control, "DescribeCluster";
    LIST_EVENTS "list_events" ADMIN, Control, "ListEvents";
    REMOVE_NODE "remove_node" ADMIN, Control, "RemoveNode";
    CREATE_BACKUP "create_backup" ADMIN, Control, "CreateBackup";
    LIST_BACKUPS "list_backups" ADMIN, Control, "ListBackups";
    DELETE_BACKUP "delete_backup" ADMIN, Control, "DeleteBackup";
    RESTORE_BACKUP "restore_backup" ADMIN, Control, "RestoreBackup";
    HEALTH "health" None, Probe;
    METRICS "metrics" READER, Probe;
    REFLECTION "reflection" READER, Probe;
    DOCUMENT "document" None, Probe;
    UNKNOWN "unknown" None, Probe;
}
