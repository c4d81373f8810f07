//! The names that rotation gives a log's old files.

const COMPRESSED: [&str; 7] = [".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".Z"];

/// Whether `name` is one that `log` may be rotated to. For `app.log`, such are `app.log.1`,
/// `app.log-20260131`, `app.log.old`, `app.1.log` and `app-2026-01-31T09-00-00.000.log`.
pub fn is_rotated(log: &str, name: &str) -> bool {
    let added = name.strip_prefix(log).filter(|added| !added.is_empty());
    if added.is_some_and(|added| added == ".old" || digits(added.trim_end_matches(".old")) > 0) {
        return true;
    }
    let (stem, extension) = log.split_at(log.rfind('.').filter(|&at| at > 0).unwrap_or(log.len()));
    let added = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension));
    // `app-2.log` is more likely the log of a second instance.
    added.is_some_and(|added| digits(added) >= if added.starts_with('.') { 1 } else { 8 })
}

pub fn is_compressed(log: &str, name: &str) -> bool {
    let plain = COMPRESSED.iter().find_map(|extension| name.strip_suffix(extension));
    plain.is_some_and(|plain| is_rotated(log, plain))
}

/// How many digits `added` has, if it is a separator and then a number or a date.
fn digits(added: &str) -> usize {
    let is_stamp = added.starts_with(['.', '-', '_'])
        && added.chars().all(|c| c.is_ascii_digit() || ".-_:TZ".contains(c));
    if is_stamp { added.bytes().filter(u8::is_ascii_digit).count() } else { 0 }
}

/// Sorts older names first, for files whose times are equal: a small number counts rotations
/// since, and a date counts forwards.
pub fn age_order(log: &str, name: &str) -> i128 {
    let added = name.strip_prefix(log).unwrap_or(name);
    let digits = String::from_iter(added.chars().filter(char::is_ascii_digit));
    let value = digits.parse().unwrap_or(0);
    if digits.len() >= 8 { value } else { -value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbered_and_dated_names_count_as_rotated() {
        for name in [
            "app.log.1",
            "app.log-20260131",
            "app.log.old",
            "app.log.2.old",
            "app.7.log",
            "app-2026-01-31T09-00-00.000.log",
        ] {
            assert!(is_rotated("app.log", name), "{name}");
            assert!(is_compressed("app.log", &format!("{name}.gz")), "{name}");
        }
        for name in [
            "app.log",
            "app.log.1.gz",
            "app.log.bak",
            "app.log.position",
            "app-2.log",
            "app.log2",
            "app.ring",
        ] {
            assert!(!is_rotated("app.log", name), "{name}");
        }
    }

    #[test]
    fn a_higher_number_and_an_earlier_date_are_older() {
        assert!(age_order("a1.log", "a1.log.10") < age_order("a1.log", "a1.log.9"));
        assert!(age_order("a1.log", "a1.log-20260130") < age_order("a1.log", "a1.log-20260131"));
    }
}
