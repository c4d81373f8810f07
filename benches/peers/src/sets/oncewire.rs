//! oncewire's figures, and their controls, from `oncewire load`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::figures::{Measure, Measured, Row, SIZES};

pub fn measure(row: Row, dir: &Path, time: Duration) -> Result<Measured> {
    let load = |flags: &str| {
        let mut load = Command::new("oncewire");
        load.args(["load", "--json", "--inline"]).args(flags.split(' '));
        if !flags.contains("--seconds") {
            load.arg(format!("--seconds={}", time.as_secs_f64()));
        }
        load.args((row != Row::Memory).then_some(["--ring".as_ref(), dir]).into_iter().flatten());
        let output = load.args((row == Row::Synced).then_some("--synced")).output()?;
        ensure!(
            output.status.success(),
            "load {flags}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(serde_json::from_slice::<Value>(&output.stdout)?)
    };
    let figure = |json: &Value, place| json.pointer(place).and_then(Value::as_f64).context(place);
    let mut measured = Measured::new();
    for size in SIZES {
        let rate =
            |flags| figure(&load(&format!("--size {size} --no-control {flags}"))?, "/ops_per_s");
        measured.push((Measure::Rate(size), rate("--replicas 3")?));
        if row == Row::Memory {
            measured.push((Measure::FanOut(size), rate("--consumers 2")? / 2.0));
        }
    }
    for (flags, ours, bare) in [
        ("", Measure::Latency, Measure::BareLatency),
        (" --idle block", Measure::BlockingLatency, Measure::BareBlockingLatency),
    ] {
        let ping = load(&format!("--replicas 3 --ping{flags}"))?;
        let sync = if row == Row::Synced { figure(&ping, "/disk_control_sync_us")? } else { 0.0 };
        measured.push((ours, figure(&ping, "/latency_us/p50")?));
        measured.push((bare, figure(&ping, "/control/latency_us/p50")? + sync));
    }

    let mut pauses = vec![
        (Measure::Killed, "--ping --kill-leader"),
        (Measure::Frozen, "--ping --freeze-leader --timeout 0.2"),
        (Measure::HandedOver, "--ping --hand-over"),
    ];
    // The ring has been filled by the time of the kill.
    let full_ring = "--kill-leader --ring-size 1GiB --size 64KiB --rate 2000 --seconds 18";
    pauses.extend((row != Row::Synced).then_some((Measure::KilledWithFullRing, full_ring)));
    for (measure, flags) in pauses {
        measured.push((
            measure,
            figure(&load(&format!("--replicas 3 --no-control {flags}"))?, "/failover_ms")?,
        ));
    }
    Ok(measured)
}
