//! `chart`: each case's speed-up against its time, with a panel for each run.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::{coord::Shift, prelude::*};

use super::report::{Run, geometric_mean};

const PANEL: (u32, u32) = (480, 420);

/// The same distance either side of a tie. Cases beyond it are drawn at the edge, as triangles.
const WIDEST: f64 = 16.0;

const FASTER: RGBColor = RGBColor(0, 114, 178);
const SLOWER: RGBColor = RGBColor(213, 94, 0);
const INK: RGBColor = RGBColor(70, 70, 70);
const GRID: RGBColor = RGBColor(230, 230, 230);

#[derive(clap::Args)]
pub struct Options {
    /// What `bench --peers --json` wrote
    #[arg(required = true, value_name = "FILE")]
    runs: Vec<PathBuf>,
    /// The SVG file
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn write(options: &Options) -> Result<()> {
    let (mut svg, count) = (String::new(), options.runs.len());
    let area = SVGBackend::with_string(&mut svg, (PANEL.0 * count as u32, PANEL.1)).into_drawing_area();
    area.fill(&WHITE)?;
    for (path, panel) in options.runs.iter().zip(area.split_evenly((1, count))) {
        let draw_file = || draw(&serde_json::from_slice(&fs::read(path)?)?, &panel);
        draw_file().with_context(|| format!("drawing {}", path.display()))?;
    }
    area.present()?;
    drop(area);
    fs::write(&options.out, svg).with_context(|| format!("writing {}", options.out.display()))
}

fn draw(run: &Run, panel: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
    let points = Vec::from_iter(run.results.iter().filter_map(|row| Some((row.ours(), row.speed_up()?))));
    ensure!(!points.is_empty(), "no case has a peer's time");
    let mean = geometric_mean(&Vec::from_iter(points.iter().map(|point| point.1)));
    let [shortest, longest] =
        [f64::min, f64::max].map(|pick| points.iter().map(|point| point.0).fold(1.0, pick));
    let (times, font) = (shortest / 2.0..longest * 2.0, ("sans-serif", 17).into_font().color(&INK));
    let title =
        format!("{} ({}): mean {mean:.2}×", run.device, run.hardware.split(',').next().unwrap_or_default());
    let mut chart = ChartBuilder::on(panel)
        .caption(title, font.clone())
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(times.clone().log_scale(), -WIDEST.log2() - 0.3..WIDEST.log2() + 0.3)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .axis_style(INK)
        .label_style(font.clone())
        .x_label_formatter(&|time| format!("{}", *time as f32))
        .y_label_formatter(&|&power| {
            if power < 0.0 { format!("1/{}", (-power).exp2()) } else { format!("{}×", power.exp2()) }
        })
        .x_desc("backfuse's time (ms)")
        .y_desc("Speed beside the fastest peer")
        .draw()?;
    chart.draw_series(LineSeries::new([(times.start, 0.0), (times.end, 0.0)], INK))?;
    for (name, colour) in [("faster", FASTER), ("slower", SLOWER)] {
        let own = Vec::from_iter(points.iter().filter(|point| (point.1 < 1.0) == (colour == SLOWER)));
        let mark = |&&(time, speed_up): &&(f64, f64)| {
            let shown = speed_up.clamp(1.0 / WIDEST, WIDEST);
            let (at, style) = ((time, shown.log2()), colour.mix(0.75).filled());
            if shown == speed_up {
                Circle::new(at, 3, style).into_dyn()
            } else {
                TriangleMarker::new(at, 5, style).into_dyn()
            }
        };
        let series = chart.draw_series(own.iter().map(mark))?;
        series.label(format!("{} {name}", own.len())).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::LowerLeft).label_font(font).draw()?)
}
