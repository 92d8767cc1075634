//! The loss curve.

use anyhow::Result;
use plotters::prelude::*;

use super::log::Entry;

const SIZE: (u32, u32) = (800, 450);

/// A longer run is drawn as the means of neighbouring steps.
const MOST_POINTS: usize = 1000;

const TRAINING: RGBColor = RGBColor(0, 114, 178);
const HELD_OUT: RGBColor = RGBColor(213, 94, 0);
const INK: RGBColor = RGBColor(70, 70, 70);
const GRID: RGBColor = RGBColor(230, 230, 230);

/// An SVG document.
pub(super) fn draw(entries: &[Entry]) -> Result<String> {
    let averaged = entries.len().div_ceil(MOST_POINTS).max(1);
    let mean = |part: &[Entry]| {
        (part[part.len() / 2].step, part.iter().map(|entry| entry.loss).sum::<f64>() / part.len() as f64)
    };
    let training = Vec::from_iter(entries.chunks(averaged).map(mean));
    let held_out = Vec::from_iter(entries.iter().filter_map(|entry| Some((entry.step, entry.eval_loss?))));
    let losses = || training.iter().chain(&held_out).map(|&(_, loss)| loss);
    let [low, high] = [f64::min, f64::max].map(|pick| losses().reduce(pick).unwrap_or(0.0));
    // Never none, since a flat curve needs an axis too.
    let margin = (0.05 * (high - low)).max(1e-3 * high.max(1.0));

    let (mut svg, font) = (String::new(), ("sans-serif", 17).into_font().color(&INK));
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(24)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(0..entries.last().map_or(1, |entry| entry.step), low - margin..high + margin)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .axis_style(INK)
        .label_style(font.clone())
        .x_desc("Step")
        .y_desc("Loss (nats per token)")
        .draw()?;
    let name = if averaged > 1 { format!("Training, mean of {averaged} steps") } else { "Training".into() };
    // A single point makes no line.
    let dot = if training.len() == 1 { 4 } else { 0 };
    for (points, name, colour, dot) in
        [(training, name, TRAINING, dot), (held_out, "Held out".into(), HELD_OUT, 4)]
    {
        if !points.is_empty() {
            let style = colour.filled().stroke_width(2);
            let series = chart.draw_series(LineSeries::new(points, style).point_size(dot))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE.mix(0.8))
        .label_font(font)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
