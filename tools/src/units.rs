//! Sizes, rates, times and addresses as people type them.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, SystemTime};

use oncewire::{Seq, Start};

/// `k`, `M` and `G` are powers of 1,000, and `Ki`, `Mi` and `Gi` of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    number(text).ok_or_else(|| "write a size such as 64, 100k, 64MiB or 1_000_000".into())
}

pub fn count(text: &str) -> Result<u64, String> {
    number(text)
        .filter(|&count| count > 0)
        .ok_or_else(|| "write a number above 0, such as 64, 100k or 1_000_000".into())
}

pub fn seq(text: &str) -> Result<u64, String> {
    number(text).ok_or_else(|| "write the number of an op, such as 0 or 1_500".into())
}

pub fn rate(text: &str) -> Result<u64, String> {
    count(text.trim().trim_end_matches("/s"))
}

fn number(text: &str) -> Option<u64> {
    // A comma groups thousands; in "1,5M" it would be a decimal mark, so that is refused.
    let is_thousands = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count() == 3;
    text.split(',').skip(1).all(is_thousands).then_some(())?;
    parse_size::parse_size(text.trim().replace(',', "")).ok()
}

const DAY: f64 = 86_400.0;

/// A bare number is in seconds.
fn time(text: &str, seconds: RangeInclusive<f64>) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let units = [
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("d", DAY),
        ("", 1.0),
    ];
    let found = units.iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    });
    found
        .filter(|found| seconds.contains(found))
        .and_then(|found| Duration::try_from_secs_f64(found).ok())
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    time(text, 0.001..=DAY)
        .ok_or_else(|| "write a time from 1ms to 24h, such as 3, 0.5 or 2m".into())
}

/// A link's timeout, or a job's lease.
pub fn timeout(text: &str) -> Result<Duration, String> {
    time(text, 0.05..=DAY)
        .ok_or_else(|| "write a time from 50ms to 24h, such as 3, 0.5 or 2m".into())
}

pub fn member_lease(text: &str) -> Result<Duration, String> {
    time(text, 0.1..=3600.0).ok_or_else(|| "write a time from 100ms to 1h, such as 10 or 2m".into())
}

pub fn retention(text: &str) -> Result<Duration, String> {
    time(text, 0.0..=DAY).ok_or_else(|| "write a time from 0 to 24h, such as 90 or 10m".into())
}

pub fn delay(text: &str) -> Result<Duration, String> {
    time(text, 0.0..=3660.0 * DAY)
        .ok_or_else(|| "write a time from 0 to ten years (3660d), such as 90, 2h or 30d".into())
}

/// A bare number would be anybody's guess, so it needs its unit.
pub fn latency(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let parse = |(unit, scale): (&str, f64)| {
        Duration::try_from_secs_f64(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
            .ok()
    };
    let time = [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)].into_iter().find_map(parse);
    time.ok_or_else(|| "write a time with its unit, such as 200us, 5ms or 1s".into())
}

pub fn start(text: &str) -> Result<Start, String> {
    let time = |seconds: &str| {
        SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?)
    };
    let start = match &*text.trim().to_lowercase() {
        "first" => Some(Start::First),
        "earliest" => Some(Start::Earliest),
        "latest" => Some(Start::Latest),
        text => text.strip_prefix('@').map_or_else(
            || number(text).map(|seq| Start::Seq(Seq(seq))),
            |seconds| time(seconds).map(Start::Time),
        ),
    };
    start.ok_or_else(|| {
        "write first, earliest, latest, a seq, or @ and the seconds since 1970".into()
    })
}

/// Where a node listens, or what it dials.
pub fn address(text: &str) -> Result<String, String> {
    if socket_path(text.trim()).is_some() {
        return Ok(text.trim().into());
    }
    host_and_port(text).map_err(|way_out| way_out + ", or unix:PATH or shm:PATH")
}

/// The path in an address of the form `unix:PATH` or `shm:PATH`. After a host of such a name comes a port.
pub fn socket_path(address: &str) -> Option<&Path> {
    let path = address.strip_prefix("unix:").or(address.strip_prefix("shm:"))?;
    (!path.is_empty() && path.parse::<u16>().is_err()).then(|| Path::new(path))
}

pub fn host_and_port(text: &str) -> Result<String, String> {
    match text.trim().rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains(['/', ' ']) && port.parse::<u16>().is_ok() =>
        {
            Ok(text.trim().into())
        }
        _ => Err("write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400".into()),
    }
}

/// To the second, in UTC, as RFC 3339 has it.
pub fn date(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        let cases = [
            ("64MiB", 64 << 20),
            ("64M", 64_000_000),
            (" 64 mb ", 64_000_000),
            ("1.5kib", 1536),
            ("0", 0),
        ];
        for (text, bytes) in cases.into_iter().chain([("1_000_000", 1_000_000), ("1,000", 1000)]) {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "1,5M", "lots", "99999999999999999999"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_and_times_take_units_and_refuse_nonsense() {
        assert_eq!(rate("100k/s"), Ok(100_000));
        assert!(rate("0").is_err());
        for (text, millis) in [("3", 3000), ("0.5", 500), ("250 ms", 250), ("2m", 120_000)] {
            assert_eq!(seconds(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["0", "-1", "nan", "inf", "1e30", "soon"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
