//! What `ls` and `stat` say of a block.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blockyard::{BlockId, BlockStatus};
use serde_json::{Value, json};

/// The end of the year 9999, after which RFC 3339 has no dates.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

/// Scripts depend on these fields: add to them, but never rename or remove one.
pub fn as_json(id: &BlockId, status: &BlockStatus) -> Value {
    json!({ "id": id.as_str(), "size": status.size, "level": level(status), "expires_at": expiry(status) })
}

pub fn level(status: &BlockStatus) -> &'static str {
    if status.level.uses_memory() { "memory_and_disk" } else { "disk_only" }
}

pub fn expiry(status: &BlockStatus) -> Option<String> {
    let date =
        |time: SystemTime| humantime::format_rfc3339_seconds(time.min(UNIX_EPOCH + LAST_DATE));
    status.expires_at.map(|time| date(time).to_string())
}
