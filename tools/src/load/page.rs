//! The results of some tests as one HTML page that needs nothing else, and as an HdrHistogram log.

use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use html_escape::encode_text;
use indicatif::HumanCount;
use plotters::prelude::*;

use super::report::{Measured, Report};
use super::verdict::Verdict;
use crate::args::Idle;

const SIZE: (u32, u32) = (900, 380);
const STYLE: &str = "body { font: 16px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #222 } \
    svg { max-width: 100%; height: auto } pre { background: #f5f5f5; padding: 1em; overflow-x: auto; font-size: 14px } \
    th { text-align: left; padding-right: 1em; vertical-align: top } td { overflow-wrap: anywhere } \
    .pass { color: #007a58 } .fail, .stopped { color: #b34700 }";
/// They can be told apart without seeing red and green.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// A line's label, its style and its points.
type Line = (String, ShapeStyle, Vec<(f64, f64)>);

/// Which axes of a plot count powers of ten.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Logarithmic {
    Neither,
    Vertical,
    Both,
}

pub fn html(reports: &[Report], verdict: &Verdict<'_>) -> anyhow::Result<String> {
    let lines = |points: fn(&Report, &Measured) -> Vec<(f64, f64)>| {
        let both = reports.iter().zip(COLOURS.iter().cycle()).flat_map(|(report, colour)| {
            let control = report.controls.iter().zip([0.4, 0.7]).map(move |(control, opacity)| {
                (
                    format!("{}, {}", report.label(), report.control_name(control)),
                    colour.mix(opacity).stroke_width(1),
                    points(report, &control.measured),
                )
            });
            [(report.label(), colour.stroke_width(2), points(report, &report.oncewire))]
                .into_iter()
                .chain(control)
        });
        Vec::from_iter(both)
    };
    let count = |value: f64| HumanCount(value as u64).to_string();
    let power_of_ten = |exponent: f64| count(10f64.powf(exponent).round());
    let throughput = plot(
        lines(over_time),
        ["seconds", "ops/s"],
        &|seconds| format!("{seconds:.1}"),
        &count,
        Logarithmic::Neither,
    )?;
    let percentile = |nines: f64| {
        format!("{:.*}%", (nines - 2.0).max(0.0) as usize, 100.0 - 100.0 / 10f64.powf(nines))
    };
    let latency = plot(
        lines(by_percentile),
        ["percentile", "µs"],
        &percentile,
        &power_of_ten,
        Logarithmic::Both,
    )?;
    let latency_over_time = plot(
        latency_lines(reports),
        ["seconds", "µs"],
        &|seconds| format!("{seconds:.1}"),
        &power_of_ten,
        Logarithmic::Vertical,
    )?;
    let summary = summary(verdict);
    let tables = String::from_iter(reports.iter().map(|report| format!("<pre>{report}</pre>\n")));
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>oncewire load</title>\n<style>{STYLE}</style>\n<h1>oncewire load</h1>\n{summary}\
         <h2>Throughput over time</h2>\n<p>Ops committed at the consumers. A control is shown by its mean.</p>\n{throughput}\n\
         <h2>Latency over time</h2>\n{latency_over_time}\n\
         <h2>Latency by percentile</h2>\n{latency}\n<h2>Figures</h2>\n{tables}</html>\n"
    ))
}

fn summary(verdict: &Verdict<'_>) -> String {
    let lines = verdict.findings().chain(verdict.failures());
    let lines = String::from_iter(lines.map(|line| format!("<p>{}</p>\n", encode_text(&line))));
    let facts = [("thresholds", verdict.thresholds())].into_iter().chain(verdict.circumstances());
    let rows = facts.map(|(name, text)| format!("<tr><th>{name}<td>{}\n", encode_text(&text)));
    let word = verdict.word();
    format!(
        "<h2 class=\"{word}\">Verdict: {word}</h2>\n{lines}<table>\n{}</table>\n",
        String::from_iter(rows)
    )
}

/// The p99 of each test. A single test also gets its median and its maximum.
fn latency_lines(reports: &[Report]) -> Vec<Line> {
    let shown: &[_] =
        if reports.len() == 1 { &[("max", 2), ("p99", 1), ("p50", 0)] } else { &[("p99", 1)] };
    let each = reports.iter().flat_map(|report| shown.iter().map(move |&shown| (report, shown)));
    let line = |((report, (name, at)), colour): ((&Report, (&str, usize)), &RGBColor)| {
        let points =
            report.latency_over_time().map(|(seconds, us)| (seconds, us[at].max(1.0).log10()));
        (format!("{}, {name}", report.label()), colour.stroke_width(2), points.collect())
    };
    each.zip(COLOURS.iter().cycle()).map(line).collect()
}

fn over_time(report: &Report, measured: &Measured) -> Vec<(f64, f64)> {
    let step = report.plan.step().as_secs_f64();
    // The last step is only partly filled.
    match measured.tally.timeline.split_last() {
        Some((_, whole)) if whole.len() > 1 => (0u32..)
            .zip(whole)
            .map(|(number, &ops)| ((f64::from(number) + 0.5) * step, ops as f64 / step))
            .collect(),
        _ => [0.0, report.oncewire.elapsed.as_secs_f64()]
            .map(|seconds| (seconds, measured.ops_per_s()))
            .into(),
    }
}

/// Both axes are logarithms: the first counts nines.
fn by_percentile(_: &Report, measured: &Measured) -> Vec<(f64, f64)> {
    let most = (measured.tally.latency.0.len().max(1) as f64).log10();
    let nines =
        (0..).map(|twentieths| f64::from(twentieths) / 20.0).take_while(|&nines| nines <= most);
    nines
        .map(|nines| (nines, measured.latency_us(1.0 - 10f64.powf(-nines)).max(1.0).log10()))
        .collect()
}

fn plot(
    lines: Vec<Line>,
    [x_name, y_name]: [&str; 2],
    x_label: &dyn Fn(f64) -> String,
    y_label: &dyn Fn(f64) -> String,
    logarithmic: Logarithmic,
) -> anyhow::Result<String> {
    let points = || lines.iter().flat_map(|line| &line.2);
    let (right, top) =
        points().fold((0.1f64, 1f64), |(right, top), &(x, y)| (right.max(x), top.max(y)));
    let right = if logarithmic == Logarithmic::Both { right.ceil() } else { right };
    let (bottom, top) = match logarithmic {
        Logarithmic::Neither => (0.0, top * 1.1),
        _ => (points().fold(top, |bottom, &(_, y)| bottom.min(y)).floor(), top.floor() + 1.0),
    };
    let (mut svg, height) = (String::new(), SIZE.1 + 20 * lines.len().div_ceil(2) as u32);
    {
        let (area, legend) = SVGBackend::with_string(&mut svg, (SIZE.0, height))
            .into_drawing_area()
            .split_vertically(SIZE.1);
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(40)
            .x_label_area_size(50)
            .y_label_area_size(120)
            .build_cartesian_2d(0.0..right, bottom..top)?;
        let (columns, rows) = match logarithmic {
            Logarithmic::Neither => (10, 6),
            Logarithmic::Vertical => (10, (top - bottom) as usize + 1),
            Logarithmic::Both => (right as usize + 1, (top - bottom) as usize + 1),
        };
        let font = ("sans-serif", 17);
        chart
            .configure_mesh()
            .x_labels(columns)
            .y_labels(rows)
            .max_light_lines(0)
            .x_desc(x_name)
            .y_desc(y_name)
            .label_style(font)
            .x_label_formatter(&|&x| x_label(x))
            .y_label_formatter(&|&y| y_label(y))
            .draw()?;
        for (number, (label, style, points)) in (0..).zip(&lines) {
            chart.draw_series(LineSeries::new(points.iter().copied(), *style))?;
            let (x, y) = (130 + number % 2 * 370, 10 + number / 2 * 20);
            legend.draw(&PathElement::new([(x, y), (x + 24, y)], *style))?;
            legend.draw(&Text::new(label.clone(), (x + 32, y - 6), font))?;
        }
    }
    Ok(svg)
}

/// A tagged histogram of nanoseconds for each test and each control.
pub fn histogram_log(reports: &[Report], began: SystemTime) -> anyhow::Result<Vec<u8>> {
    let (mut log, mut serializer, mut at) =
        (Vec::new(), V2DeflateSerializer::new(), Duration::ZERO);
    let mut writer = IntervalLogWriterBuilder::new()
        .with_start_time(began)
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut log, &mut serializer)?;
    for report in reports {
        let controls = report.controls.iter().map(|control| {
            let is_extra = report.controls.len() > 1 && control.idle == Some(Idle::Spin);
            (if is_extra { "spinning-control" } else { "control" }, &control.measured)
        });
        for (who, measured) in controls.chain([("oncewire", &report.oncewire)]) {
            let tag = format!(
                "{who}-{}B-{}",
                report.plan.size,
                report.plan.rate.map_or("max".into(), |rate| rate.to_string())
            );
            writer.write_histogram(
                &measured.tally.latency.0,
                at,
                measured.elapsed,
                Tag::new(&tag),
            )?;
            at += measured.elapsed;
        }
    }
    Ok(log)
}
