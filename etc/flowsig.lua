-- Wireshark dissectors for Flowsig: GIST (RFC 5971) and NSLP. See docs/monitoring.md.
-- Use:  wireshark -X lua_script:flowsig.lua

-- The tables from here on are written by `python -m tests.monitoring.reference`.
local UNI_PORT, NNI_PORT = 50001, 50002
local NSLP_ID, GIST_MAGIC = 32704, 0x4e04bda5
local GIST_MESSAGES = {
    [0] = "Query",
    [1] = "Response",
    [2] = "Confirm",
    [3] = "Data",
    [4] = "Error",
    [5] = "Hello",
}
local GIST_OBJECTS = {
    [0] = "mri",
    [1] = "session",
    [2] = "nli",
    [3] = "proposal",
    [4] = "configuration",
    [5] = "query_cookie",
    [6] = "responder_cookie",
    [8] = "data",
    [9] = "error",
    [10] = "hello_id",
}
local GIST_LAYERS = {
    [1] = "FORWARDS_TCP",
    [2] = "TLS",
}
local GIST_ERRORS = {
    ["1.0"] = "unknown version",
    ["1.1"] = "unknown type",
    ["1.2"] = "invalid r flag",
    ["1.3"] = "incorrect message length",
    ["1.4"] = "invalid e flag",
    ["1.5"] = "invalid c flag",
    ["2.0"] = "hop limit exceeded",
    ["3.0"] = "incorrect encapsulation",
    ["4.0"] = "incorrectly delivered message",
    ["5.0"] = "no routing state",
    ["6.0"] = "unknown nslp",
    ["7.0"] = "endpoint found",
    ["9.0"] = "duplicate object",
    ["9.1"] = "unrecognised object",
    ["9.2"] = "missing object",
    ["9.3"] = "invalid object type",
    ["9.5"] = "invalid extensibility flags",
    ["10.0"] = "incorrect length",
    ["10.1"] = "value not supported",
    ["10.2"] = "invalid flag combination",
    ["10.3"] = "empty list",
    ["10.4"] = "invalid cookie",
    ["10.5"] = "stack mismatch",
    ["12.0"] = "mri too wild",
}
local MESSAGES = {
    [1] = "Reply",
    [2] = "SetupRequest",
    [3] = "DeleteRequest",
    [4] = "NotifyRequest",
    [5] = "ListRequest",
    [6] = "ShowRequest",
    [7] = "CaptureRequest",
    [8] = "RecoverRequest",
    [9] = "ForgetRequest",
    [10] = "ReadRequest",
    [11] = "WriteRequest",
    [12] = "EventsRequest",
    [13] = "KeysRequest",
    [14] = "PromoteRequest",
    [15] = "DrainRequest",
    [20] = "SetUploadRequest",
    [21] = "SetChangeRequest",
    [22] = "SetShowRequest",
    [24] = "ObserveRequest",
    [25] = "PlanRequest",
    [26] = "HistoryRequest",
    [27] = "RollbackRequest",
    [28] = "ConfirmRequest",
    [64] = "Prepare",
    [65] = "Vote",
    [66] = "Abort",
    [67] = "Decision",
    [68] = "Report",
    [69] = "Digest",
    [70] = "Offer",
    [71] = "Notify",
    [72] = "Notified",
    [73] = "Inspect",
    [74] = "Inspection",
    [75] = "Recall",
    [76] = "Recollection",
    [77] = "Superseded",
    [90] = "SetFetch",
    [91] = "SetPiece",
    [100] = "HistoryFetch",
    [101] = "HistoryPage",
}
local OBJECTS = {
    Reply = {
        [1] = { "id", "text" },
        [2] = { "outcome", "text" },
        [3] = { "platform", "text" },
        [4] = { "cause", "text" },
        [5] = { "generation", "number" },
        [6] = { "remarks", "Remark" },
        [7] = { "pending", "text" },
        [8] = { "services", "ServiceInfo" },
        [9] = { "pcap", "bytes" },
        [10] = { "replaced", "number" },
        [11] = { "text", "text" },
        [12] = { "position", "number" },
        [13] = { "events", "Event" },
        [14] = { "keys", "KeyInfo" },
        [40] = { "coordinator", "Platform" },
        [70] = { "code", "text" },
        [90] = { "sets", "NamedSet" },
        [100] = { "revisions", "Revision" },
        [101] = { "unconfirmed", "Unconfirmed" },
    },
    SetupRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [6] = { "head", "text" },
        [7] = { "fpr", "Fpr" },
        [8] = { "expected", "number" },
        [9] = { "drops_expectations", "flag" },
        [10] = { "owner", "Owner" },
        [100] = { "folder", "text" },
        [101] = { "confirm_seconds", "number" },
    },
    DeleteRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [6] = { "head", "text" },
        [8] = { "expected", "number" },
        [9] = { "releases", "flag" },
    },
    NotifyRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [6] = { "head", "text" },
        [7] = { "text", "text" },
    },
    ListRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [8] = { "with_routes", "flag" },
        [100] = { "service", "text" },
        [101] = { "with_deleted", "flag" },
    },
    ShowRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [8] = { "owned_flow", "text" },
    },
    CaptureRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [7] = { "pm", "text" },
        [8] = { "since", "number" },
    },
    RecoverRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [7] = { "platforms", "Platform" },
    },
    ForgetRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [7] = { "platform", "text" },
        [8] = { "as_head", "flag" },
        [9] = { "flow", "text" },
    },
    ReadRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [7] = { "pm", "text" },
        [8] = { "handler", "text" },
    },
    WriteRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [7] = { "pm", "text" },
        [8] = { "handler", "text" },
        [9] = { "value", "text" },
        [10] = { "expected", "number" },
    },
    EventsRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [8] = { "since", "number" },
    },
    KeysRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [7] = { "renews", "flag" },
        [8] = { "border", "text" },
    },
    PromoteRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [7] = { "platform", "text" },
        [52] = { "alive", "text" },
    },
    DrainRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [7] = { "platform", "text" },
        [8] = { "undoes", "flag" },
    },
    SetUploadRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [90] = { "digest", "text" },
        [91] = { "total", "number" },
        [92] = { "offset", "number" },
        [93] = { "data", "bytes" },
    },
    SetChangeRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [90] = { "edit", "text" },
        [91] = { "entries", "NamedSet" },
    },
    SetShowRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [90] = { "set", "text" },
    },
    ObserveRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [80] = { "observer", "number" },
        [81] = { "pattern", "text" },
    },
    PlanRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [6] = { "head", "text" },
        [7] = { "fpr", "Fpr" },
        [8] = { "expected", "number" },
        [9] = { "drops_expectations", "flag" },
        [10] = { "owner", "Owner" },
        [100] = { "folder", "text" },
        [101] = { "confirm_seconds", "number" },
        [102] = { "batch", "number" },
        [103] = { "without", "ServiceKey" },
    },
    HistoryRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
    },
    RollbackRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [100] = { "generation", "number" },
    },
    ConfirmRequest = {
        [1] = { "id", "text" },
        [2] = { "timeout_ms", "number" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
    },
    Prepare = {
        [1] = { "generation", "Generation" },
        [2] = { "timeout_ms", "number" },
        [3] = { "premises", "Premise" },
        [4] = { "direct", "flag" },
    },
    Vote = {
        [1] = { "key", "ServiceKey" },
        [2] = { "stamp", "number" },
        [3] = { "objection", "text" },
        [4] = { "platform", "text" },
        [5] = { "cause", "text" },
        [6] = { "floor", "number" },
        [7] = { "remarks", "Remark" },
        [8] = { "is_current", "flag" },
        [9] = { "outdated", "text" },
        [12] = { "cannot_seal", "text" },
        [70] = { "code", "text" },
    },
    Abort = {
        [1] = { "key", "ServiceKey" },
        [2] = { "stamp", "number" },
        [40] = { "term", "Term" },
    },
    Decision = {
        [1] = { "key", "ServiceKey" },
        [2] = { "decided", "number" },
        [3] = { "live", "number" },
        [4] = { "keep_from", "number" },
        [5] = { "number", "number" },
        [6] = { "generation", "Generation" },
        [7] = { "awaited", "flag" },
        [40] = { "term", "Term" },
        [51] = { "former_heads", "Platform" },
    },
    Report = {
        [1] = { "key", "ServiceKey" },
        [2] = { "decided", "number" },
        [3] = { "keep_from", "number" },
        [4] = { "floor", "number" },
        [5] = { "holdings", "Holding" },
        [6] = { "serving", "flag" },
        [7] = { "done", "flag" },
        [8] = { "fault", "text" },
        [40] = { "term", "Term" },
        [41] = { "is_outdated", "flag" },
        [42] = { "discards", "Discard" },
    },
    Digest = {
        [1] = { "instance", "number" },
        [2] = { "buckets", "bytes" },
        [3] = { "trouble", "text" },
        [4] = { "contents", "bytes" },
        [8] = { "abilities", "Abilities" },
    },
    Offer = {
        [1] = { "generation", "Generation" },
    },
    Notify = {
        [1] = { "id", "number" },
        [2] = { "key", "ServiceKey" },
        [3] = { "origin", "text" },
        [4] = { "timeout_ms", "number" },
        [5] = { "upstream", "flag" },
        [6] = { "text", "text" },
    },
    Notified = {
        [1] = { "id", "number" },
        [2] = { "remarks", "Remark" },
        [3] = { "platform", "text" },
        [4] = { "cause", "text" },
    },
    Inspect = {
        [1] = { "id", "number" },
        [2] = { "key", "ServiceKey" },
        [3] = { "stamp", "number" },
        [4] = { "pm", "text" },
        [5] = { "since", "number" },
        [6] = { "handler", "text" },
        [7] = { "value", "text" },
        [8] = { "addresses", "text" },
        [9] = { "outlets", "Outlet" },
        [80] = { "observer", "number" },
        [81] = { "pattern", "text" },
        [100] = { "dry_run", "DryRun" },
    },
    Inspection = {
        [1] = { "id", "number" },
        [2] = { "cause", "text" },
        [3] = { "hook", "text" },
        [4] = { "counters", "Counter" },
        [5] = { "pcap", "bytes" },
        [6] = { "position", "number" },
        [7] = { "text", "text" },
        [8] = { "abilities", "Abilities" },
        [9] = { "keys", "PublicKey" },
        [10] = { "mtus", "number" },
        [11] = { "carrying", "text" },
        [20] = { "lag_ms", "number" },
        [40] = { "is_broken", "flag" },
        [50] = { "is_drained", "flag" },
        [100] = { "notes", "text" },
    },
    Recall = {
        [1] = { "id", "number" },
        [2] = { "after", "ServiceKey" },
    },
    Recollection = {
        [1] = { "id", "number" },
        [2] = { "records", "Record" },
        [3] = { "more", "flag" },
    },
    Superseded = {
        [1] = { "key", "ServiceKey" },
        [2] = { "term", "Term" },
    },
    SetFetch = {
        [1] = { "id", "number" },
        [2] = { "digest", "text" },
        [3] = { "offset", "number" },
    },
    SetPiece = {
        [1] = { "id", "number" },
        [2] = { "total", "number" },
        [3] = { "data", "bytes" },
    },
    HistoryFetch = {
        [1] = { "id", "number" },
        [2] = { "key", "ServiceKey" },
        [3] = { "known", "number" },
    },
    HistoryPage = {
        [1] = { "id", "number" },
        [2] = { "revisions", "Revision" },
    },
    Remark = {
        [1] = { "platform", "text" },
        [2] = { "text", "text" },
    },
    ServiceInfo = {
        [1] = { "key", "ServiceKey" },
        [2] = { "state", "text" },
        [3] = { "generation", "number" },
        [4] = { "cause", "text" },
        [5] = { "route", "Platform" },
        [6] = { "pending", "text" },
        [7] = { "fpr", "Fpr" },
        [8] = { "shares", "ShareInfo" },
        [9] = { "proved", "number" },
        [10] = { "owner", "Owner" },
        [11] = { "tunnels", "TunnelInfo" },
        [40] = { "coordinator", "Platform" },
        [100] = { "folder", "text" },
        [101] = { "unconfirmed", "Unconfirmed" },
    },
    Event = {
        [1] = { "time", "number" },
        [2] = { "kind", "text" },
        [3] = { "service", "text" },
        [4] = { "tenant", "text" },
        [5] = { "flow", "text" },
        [6] = { "generation", "number" },
        [7] = { "platform", "text" },
        [8] = { "text", "text" },
        [9] = { "by", "text" },
    },
    KeyInfo = {
        [1] = { "address", "text" },
        [2] = { "key", "text" },
        [3] = { "port", "number" },
        [4] = { "is_for_borders", "flag" },
        [5] = { "is_retired", "flag" },
        [6] = { "tunnels", "number" },
    },
    Platform = {
        [1] = { "name", "text" },
        [2] = { "address", "text" },
        [3] = { "port", "number" },
    },
    NamedSet = {
        [1] = { "name", "text" },
        [2] = { "size", "number" },
        [3] = { "has_ports", "flag" },
        [4] = { "digest", "text" },
        [5] = { "changes", "bytes" },
        [6] = { "version", "number" },
        [7] = { "is_kept", "flag" },
        [8] = { "content", "bytes" },
    },
    Revision = {
        [1] = { "generation", "number" },
        [2] = { "note", "ChangeNote" },
        [3] = { "is_deletion", "flag" },
        [4] = { "fpr", "Fpr" },
        [5] = { "amended", "ChangeNote" },
        [6] = { "by_admin", "flag" },
        [7] = { "folder", "Folder" },
    },
    Unconfirmed = {
        [1] = { "until", "number" },
        [2] = { "seconds", "number" },
        [3] = { "back_to", "number" },
    },
    Fpr = {
        [1] = { "name", "text" },
        [2] = { "fpros", "Fpro" },
        [3] = { "standbys", "Standby" },
        [4] = { "expectations", "Expected" },
        [5] = { "confined_to", "text" },
        [6] = { "encrypt", "flag" },
        [7] = { "heartbeat_ms", "number" },
        [90] = { "sets", "NamedSet" },
    },
    Owner = {
        [1] = { "booking", "text" },
        [2] = { "version", "number" },
        [3] = { "annotation", "bytes" },
        [4] = { "is_edited", "flag" },
    },
    ServiceKey = {
        [1] = { "head", "text" },
        [2] = { "tenant", "text" },
        [3] = { "service", "text" },
        [4] = { "flow", "text" },
    },
    Generation = {
        [1] = { "key", "ServiceKey" },
        [2] = { "number", "number" },
        [3] = { "stamp", "number" },
        [4] = { "epoch", "number" },
        [5] = { "fpr", "Fpr" },
        [6] = { "tunnel_ids", "number" },
        [7] = { "by_admin", "flag" },
        [8] = { "proved", "number" },
        [9] = { "owner", "Owner" },
        [10] = { "secrets", "bytes" },
        [11] = { "keys", "PublicKey" },
        [12] = { "stages", "Stage" },
        [40] = { "term", "Term" },
        [50] = { "moves", "Move" },
        [100] = { "note", "ChangeNote" },
        [101] = { "amended", "ChangeNote" },
        [102] = { "folder", "Folder" },
        [103] = { "unconfirmed", "Unconfirmed" },
    },
    Premise = {
        [1] = { "platform", "text" },
        [2] = { "kind", "text" },
        [3] = { "matter", "text" },
        [4] = { "nic", "text" },
        [5] = { "family", "number" },
    },
    Term = {
        [1] = { "number", "number" },
        [2] = { "coordinator", "Platform" },
        [3] = { "history", "Handover" },
    },
    Holding = {
        [1] = { "stamp", "number" },
        [2] = { "epoch", "number" },
        [3] = { "digest", "bytes" },
    },
    Discard = {
        [1] = { "term", "number" },
        [2] = { "coordinator", "text" },
        [3] = { "generation", "number" },
        [4] = { "is_deletion", "flag" },
    },
    Abilities = {
        [1] = { "seals", "flag" },
        [2] = { "encrypts", "flag" },
        [3] = { "keys", "text" },
        [4] = { "replicates", "flag" },
        [50] = { "moves_flows", "flag" },
        [90] = { "has_sets", "flag" },
        [100] = { "has_dry_runs", "flag" },
    },
    Outlet = {
        [1] = { "nic", "text" },
        [2] = { "address", "text" },
        [3] = { "peer", "text" },
    },
    DryRun = {
        [1] = { "generation", "Generation" },
        [2] = { "timeout_ms", "number" },
        [3] = { "premises", "Premise" },
        [4] = { "batch", "number" },
        [5] = { "without", "ServiceKey" },
    },
    Counter = {
        [1] = { "name", "text" },
        [2] = { "value", "number" },
    },
    PublicKey = {
        [1] = { "platform", "text" },
        [2] = { "address", "text" },
        [3] = { "key", "text" },
        [4] = { "port", "number" },
    },
    Record = {
        [1] = { "key", "ServiceKey" },
        [2] = { "head", "Platform" },
        [3] = { "generations", "Generation" },
        [4] = { "decided", "number" },
        [5] = { "live", "number" },
        [6] = { "keep_from", "number" },
        [7] = { "number", "number" },
        [8] = { "pending", "Platform" },
        [9] = { "asked", "bytes" },
        [10] = { "unverified", "flag" },
        [11] = { "published", "DnsName" },
        [12] = { "is_released", "flag" },
        [40] = { "term", "Term" },
        [41] = { "decided_term", "Term" },
        [42] = { "heirs", "text" },
        [50] = { "presumed_dead", "text" },
        [51] = { "former_heads", "Platform" },
        [100] = { "earlier_sets", "text" },
    },
    ShareInfo = {
        [1] = { "platform", "text" },
        [2] = { "state", "text" },
        [3] = { "cause", "text" },
        [4] = { "hook", "text" },
        [5] = { "counters", "Counter" },
        [6] = { "role", "text" },
        [20] = { "lag_ms", "number" },
    },
    TunnelInfo = {
        [1] = { "platform", "text" },
        [2] = { "interface", "text" },
        [3] = { "peer", "text" },
        [4] = { "protection", "text" },
        [5] = { "detail", "text" },
    },
    ChangeNote = {
        [1] = { "time", "number" },
        [2] = { "by", "text" },
        [3] = { "what", "text" },
    },
    Folder = {
        [1] = { "name", "text" },
        [2] = { "tenant", "text" },
    },
    Fpro = {
        [1] = { "platform", "Platform" },
        [2] = { "interfaces", "Interface" },
        [3] = { "pms", "Pm" },
        [4] = { "connections", "Connection" },
        [5] = { "actions", "Action" },
    },
    Standby = {
        [1] = { "replaces", "text" },
        [2] = { "fpro", "Fpro" },
        [3] = { "is_active", "flag" },
    },
    Expected = {
        [1] = { "demand", "text" },
        [2] = { "pattern", "text" },
        [3] = { "fields", "text" },
        [4] = { "interface", "text" },
        [5] = { "best_effort", "flag" },
    },
    Stage = {
        [1] = { "platforms", "text" },
        [2] = { "active", "number" },
    },
    Move = {
        [1] = { "id", "number" },
        [2] = { "type", "text" },
        [3] = { "sources", "Site" },
        [4] = { "targets", "Site" },
    },
    Handover = {
        [1] = { "term", "number" },
        [2] = { "coordinator", "text" },
        [3] = { "decided", "number" },
        [4] = { "live", "number" },
        [5] = { "generation", "number" },
    },
    DnsName = {
        [1] = { "hostname", "text" },
        [2] = { "address", "text" },
        [3] = { "ttl", "number" },
    },
    Interface = {
        [1] = { "name", "text" },
        [2] = { "nic", "text" },
        [3] = { "direction", "text" },
        [4] = { "address", "text" },
        [5] = { "number", "number" },
        [6] = { "config", "text" },
    },
    Pm = {
        [1] = { "name", "text" },
        [2] = { "type", "text" },
        [3] = { "ports", "Interface" },
        [4] = { "config", "text" },
        [5] = { "image", "text" },
        [6] = { "required", "flag" },
        [7] = { "constraints", "text" },
    },
    Connection = {
        [1] = { "name", "text" },
        [2] = { "source", "text" },
        [3] = { "target", "text" },
        [4] = { "pm", "text" },
    },
    Action = {
        [1] = { "name", "text" },
        [2] = { "kind", "text" },
        [3] = { "interface", "text" },
        [4] = { "peer_action", "text" },
        [5] = { "other_interface", "text" },
        [6] = { "pattern", "text" },
        [7] = { "address", "text" },
        [8] = { "port", "number" },
        [9] = { "hostname", "text" },
        [10] = { "ttl", "number" },
        [11] = { "tunnel_id", "number" },
        [12] = { "encrypt", "flag" },
        [13] = { "secret", "text" },
        [14] = { "is_open", "flag" },
        [15] = { "own_key", "text" },
        [16] = { "peer_key", "text" },
        [17] = { "peer_port", "number" },
        [30] = { "prefix", "text" },
    },
    Site = {
        [1] = { "platform", "text" },
        [2] = { "address", "text" },
        [3] = { "pm", "text" },
    },
}
-- End of the tables.

local nslp = Proto("nslp", "Flowsig NSLP")
local gist = Proto("gist", "General Internet Signalling Transport")

local NSLP_HEADER, OBJECT_HEADER, GIST_HEADER, PIECE_HEADER = 8, 6, 8, 24
local SUMMARISED = { service = true, outcome = true, cause = true }

local n = {
    version = ProtoField.uint8("nslp.version", "Version"),
    type = ProtoField.uint8("nslp.type", "Type", base.DEC, MESSAGES),
    length = ProtoField.uint32("nslp.length", "Length"),
    unknown = ProtoField.uint16("nslp.unknown", "Unknown object"),
    service = ProtoField.string("nslp.service", "Service, in any object"),
    tenant = ProtoField.string("nslp.tenant", "Tenant, in any object"),
}
local MAKERS = {
    text = ProtoField.string,
    number = ProtoField.uint64,
    flag = ProtoField.bool,
    bytes = ProtoField.bytes,
}
for class, fields in pairs(OBJECTS) do
    for _, field in pairs(fields) do
        local name = "nslp." .. class:lower() .. "." .. field[1]
        n[name] = (MAKERS[field[2]] or ProtoField.none)(name, field[1])
        field.item = n[name]
    end
end
nslp.fields = n

local g = {
    magic = ProtoField.bytes("gist.magic", "Magic number"),
    version = ProtoField.uint8("gist.version", "Version"),
    hops = ProtoField.uint8("gist.hops", "Hops"),
    length = ProtoField.uint16("gist.length", "Length in words"),
    nslp_id = ProtoField.uint16("gist.nslp_id", "NSLP id"),
    stateless = ProtoField.bool("gist.c", "C: needs no routing state", 8, nil, 0x80),
    type = ProtoField.uint8("gist.type", "Type", base.DEC, GIST_MESSAGES, 0x7f),
    from_source = ProtoField.bool("gist.s", "S: from the source", 8, nil, 0x80),
    reply_wanted = ProtoField.bool("gist.r", "R: a reply is wanted", 8, nil, 0x40),
    explicit = ProtoField.bool("gist.e", "E: explicitly routed", 8, nil, 0x20),
    object = ProtoField.uint16("gist.object", "Object", base.DEC, GIST_OBJECTS, 0x0fff),
    value = ProtoField.bytes("gist.value", "Value"),
    source = ProtoField.string("gist.mri.source", "Source"),
    destination = ProtoField.string("gist.mri.destination", "Destination"),
    identity = ProtoField.string("gist.nli.identity", "Platform"),
    validity = ProtoField.uint32("gist.nli.validity", "Validity in ms"),
    address = ProtoField.string("gist.nli.address", "Address"),
    layer = ProtoField.uint8("gist.proposal.layer", "Layer", base.DEC, GIST_LAYERS),
    hold_time = ProtoField.uint32("gist.hold_time", "Hold time in ms"),
    error = ProtoField.string("gist.error", "Error"),
    piece_length = ProtoField.uint16("gist.piece.length", "Bytes in this piece"),
    total = ProtoField.uint32("gist.piece.total", "Bytes in the payload"),
    stream = ProtoField.uint64("gist.piece.stream", "Stream", base.HEX),
    number = ProtoField.uint64("gist.piece.number", "Number"),
}
gist.fields = g

local bad_nslp = ProtoExpert.new(
    "nslp.malformed", "Malformed NSLP", expert.group.MALFORMED, expert.severity.ERROR)
local bad_gist = ProtoExpert.new(
    "gist.malformed", "Malformed GIST", expert.group.MALFORMED, expert.severity.ERROR)
nslp.experts, gist.experts = { bad_nslp }, { bad_gist }

local function tell(pinfo, protocol, text)
    pinfo.cols.protocol = protocol
    pinfo.cols.info:set((text:gsub("%c", "?")) .. "  ")
    pinfo.cols.info:fence()
end

-- Gives each whole message to `dissect`, and asks TCP or TLS for the rest of the last.
local function each_message(tvb, pinfo, header, size_of, dissect)
    local at = 0
    while at < tvb:len() do
        local left = tvb:len() - at
        local size = left >= header and size_of(tvb(at, header))
        if not size or size > left then
            pinfo.desegment_offset = at
            pinfo.desegment_len = size and size - left or DESEGMENT_ONE_MORE_SEGMENT
            break
        end
        dissect(tvb(at, size))
        at = at + size
    end
    return tvb:len()
end

-- NSLP

local add_objects

local function add_field(tree, field, whole, summary)
    local name, kind = field[1], field[2]
    local value = whole:len() > OBJECT_HEADER and whole:range(OBJECT_HEADER)
    if kind == "text" then
        local text = value and value:string(ENC_UTF_8) or ""
        tree:add(field.item, whole, text)
        if name == "service" or name == "tenant" then
            tree:add(n[name], whole, text):set_hidden()
        end
        if SUMMARISED[name] and not summary[name] then
            summary[name] = true
            table.insert(summary, text)
        end
    elseif kind == "bytes" then
        if value then tree:add(field.item, value) end
    elseif kind == "number" or kind == "flag" then
        if value and value:len() > 8 then
            return tree:add_proto_expert_info(bad_nslp, "a number has more than 8 bytes")
        end
        local number = value and value:uint64() or UInt64(0)
        tree:add(field.item, whole, kind == "flag" and number:tonumber() or number)
    else
        local inner = tree:add(field.item, whole):append_text(": " .. kind)
        if value then add_objects(inner, kind, value, summary) end
    end
end

function add_objects(tree, class, range, summary)
    local at = 0
    while at < range:len() do
        local left = range:len() - at
        local size = OBJECT_HEADER + (left >= OBJECT_HEADER and range:range(at + 2, 4):uint() or 0)
        if size > left then
            return tree:add_proto_expert_info(bad_nslp, "an object runs past its " .. class)
        end
        local whole = range:range(at, size)
        local tag = whole:bitfield(4, 12)
        if OBJECTS[class][tag] then
            add_field(tree, OBJECTS[class][tag], whole, summary)
        else
            tree:add(n.unknown, whole, tag)
        end
        at = at + size
    end
end

local function nslp_size(header)
    return NSLP_HEADER + (header:range(0, 1):uint() == 1 and header:range(4, 4):uint() or 0)
end

local function add_nslp(message, pinfo, root)
    local tree, class = root:add(nslp, message), MESSAGES[message:range(1, 1):uint()]
    tree:add(n.version, message:range(0, 1))
    tree:add(n.type, message:range(1, 1))
    tree:add(n.length, message:range(4, 4))
    local summary = { class or "Unknown message" }
    if message:range(0, 1):uint() ~= 1 then
        tree:add_proto_expert_info(bad_nslp, "not version 1")
    elseif class and message:len() > NSLP_HEADER then
        add_objects(tree, class, message:range(NSLP_HEADER), summary)
    end
    tree:append_text(", " .. summary[1])
    tell(pinfo, "NSLP", table.concat(summary, " "))
end

function nslp.dissector(tvb, pinfo, root)
    return each_message(tvb, pinfo, NSLP_HEADER, nslp_size, function(message)
        add_nslp(message, pinfo, root)
    end)
end

-- GIST

local payloads = {}

function gist.init()
    payloads = {}
end

-- Wireshark comes back to packets in any order, so a payload is kept with its last piece's place.
local function joined(value, piece, pinfo)
    local total = value:range(4, 4):uint()
    if piece:len() == total then return piece:tvb() end
    local key = value:range(8, 16):bytes():tohex()
    payloads[key] = payloads[key] or { data = ByteArray.new() }
    local payload = payloads[key]
    if not pinfo.visited and not payload.frame then
        payload.data:append(piece:bytes())
        if payload.data:len() >= total then
            payload.frame, payload.last = pinfo.number, piece:raw()
        end
    end
    if payload.frame == pinfo.number and payload.last == piece:raw() then
        return payload.data:tvb("Joined payload")
    end
end

local function address(value, at, version)
    return tostring(version == 6 and value:range(at, 16):ipv6() or value:range(at, 4):ipv4())
end

local VALUES = {}

function VALUES.mri(tree, value)
    local version = value:bitfield(16, 4)
    local size = version == 6 and 16 or 4
    tree:add(g.source, value:range(4, size), address(value, 4, version))
    tree:add(g.destination, value:range(4 + size, size), address(value, 4 + size, version))
end

function VALUES.nli(tree, value)
    local size = value:range(0, 1):uint()
    local at = 8 + size + (-size) % 4
    tree:add(g.validity, value:range(4, 4))
    tree:add(g.identity, value:range(8, size), value:range(8, size):string(ENC_UTF_8))
    tree:add(g.address, value:range(at), address(value, at, value:bitfield(16, 4)))
end

function VALUES.proposal(tree, value)
    local at = 4
    for _ = 1, value:range(0, 1):uint() do
        local count = value:range(at, 1):uint()
        for layer = 1, count do tree:add(g.layer, value:range(at + layer, 1)) end
        at = at + count + 1 + (-count - 1) % 4
    end
end

function VALUES.configuration(tree, value)
    tree:add(g.hold_time, value:range(4, 4))
end

function VALUES.error(tree, value)
    local code = value:range(1, 2):uint() .. "." .. value:range(3, 1):uint()
    tree:add(g.error, value:range(0, 4), GIST_ERRORS[code] or code)
end

-- Returns the payload, if this piece is its last.
function VALUES.data(tree, value, pinfo)
    tree:add(g.piece_length, value:range(2, 2))
    tree:add(g.total, value:range(4, 4))
    tree:add(g.stream, value:range(8, 8))
    tree:add(g.number, value:range(16, 8))
    local size = value:range(2, 2):uint()
    return size > 0 and joined(value, value:range(PIECE_HEADER, size), pinfo)
end

local function add_gist_objects(tree, message, pinfo)
    local at, payload = GIST_HEADER, nil
    while at < message:len() do
        local header = message:range(at, 4)
        local name, size = GIST_OBJECTS[header:bitfield(4, 12)], 4 * header:bitfield(20, 12)
        local object = tree:add(g.object, header:range(0, 2))
        local is_ours = name ~= "data" or message:range(4, 2):uint() == NSLP_ID
        if size > 0 and VALUES[name] and is_ours then
            payload = VALUES[name](object, message:range(at + 4, size), pinfo) or payload
        elseif size > 0 then
            object:add(g.value, message:range(at + 4, size))
        end
        at = at + 4 + size
    end
    return payload
end

local function add_gist(message, pinfo, root)
    local tree = root:add(gist, message)
    tree:add(g.version, message:range(0, 1))
    tree:add(g.hops, message:range(1, 1))
    tree:add(g.length, message:range(2, 2))
    tree:add(g.nslp_id, message:range(4, 2))
    for _, field in ipairs({ g.stateless, g.type }) do tree:add(field, message:range(6, 1)) end
    for _, field in ipairs({ g.from_source, g.reply_wanted, g.explicit }) do
        tree:add(field, message:range(7, 1))
    end
    local kind = GIST_MESSAGES[message:bitfield(49, 7)] or "Unknown message"
    tree:append_text(", " .. kind)
    -- A range that lies outside the message raises an error.
    local is_whole, payload = pcall(add_gist_objects, tree, message, pinfo)
    if is_whole and payload then
        return nslp.dissector:call(payload, pinfo, root)
    elseif not is_whole then
        tree:add_proto_expert_info(bad_gist, "an object is cut short")
    end
    tell(pinfo, "GIST", kind)
end

local function gist_size(header)
    return GIST_HEADER + 4 * header:range(2, 2):uint()
end

function gist.dissector(tvb, pinfo, root)
    if tvb:len() >= 4 + GIST_HEADER and tvb(0, 4):uint() == GIST_MAGIC then
        root:add(g.magic, tvb(0, 4)):set_hidden()
        add_gist(tvb(4), pinfo, root)
        return tvb:len()
    end
    return each_message(tvb, pinfo, GIST_HEADER, gist_size, function(message)
        add_gist(message, pinfo, root)
    end)
end

-- Other ports, and `security = none`, are a matter for "Decode As".
local tcp, tls = DissectorTable.get("tcp.port"), DissectorTable.get("tls.port")
for port, proto in pairs({ [UNI_PORT] = nslp, [NNI_PORT] = gist }) do
    tcp:add(port, Dissector.get("tls"))
    tcp:add_for_decode_as(proto)
    tls:add(port, proto)
end
DissectorTable.get("udp.port"):add(NNI_PORT, gist)
