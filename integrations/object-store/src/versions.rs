//! Telling the versions of an object apart, in the origin's answers and in callers' requests.

use object_store::{GetOptions, GetRange, ObjectMeta};

/// Whether nothing tells two answers apart. Azure quotes an ETag in a header and not in a listing,
/// and a header's time has only whole seconds.
pub fn is_same(one: &ObjectMeta, other: &ObjectMeta) -> bool {
    let times = [one.last_modified, other.last_modified];
    let is_same_time = match times.iter().any(|time| time.timestamp_subsec_nanos() == 0) {
        true => times[0].timestamp() == times[1].timestamp(),
        false => times[0] == times[1],
    };
    is_same_time
        && one.size == other.size
        && one.e_tag.as_deref().map(unquoted) == other.e_tag.as_deref().map(unquoted)
        && one.version.as_ref().zip(other.version.as_ref()).is_none_or(|(one, other)| one == other)
}

/// Whether a request has an ETag, a time or a size that its caller cannot have from this version.
pub fn points_elsewhere(options: &GetOptions, meta: &ObjectMeta) -> bool {
    let own = meta.e_tag.as_deref().map(unquoted);
    let mut tags = tags(&options.if_match).chain(tags(&options.if_none_match));
    let mut times = options.if_modified_since.iter().chain(&options.if_unmodified_since);
    tags.any(|tag| tag != "*" && Some(unquoted(tag)) != own)
        || times.any(|&time| time > meta.last_modified)
        || matches!(&options.range, Some(GetRange::Bounded(range)) if range.end > meta.size)
}

/// Whether any origin would find that this version meets a request's conditions. Some take an ETag
/// in `If-None-Match` to match even if it is weak or unquoted.
pub fn meets_conditions(options: &GetOptions, meta: &ObjectMeta) -> bool {
    let own = meta.e_tag.as_deref().map(unquoted);
    options.check_preconditions(meta).is_ok()
        && tags(&options.if_none_match)
            .all(|tag| Some(unquoted(tag.trim_start_matches("W/"))) != own)
}

fn tags(condition: &Option<String>) -> impl Iterator<Item = &str> {
    condition.iter().flat_map(|list| list.split(',')).map(str::trim)
}

fn unquoted(tag: &str) -> &str {
    tag.trim_matches('"')
}
