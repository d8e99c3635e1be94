//! Line charts as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

pub type Series = (String, Vec<(f64, f64)>);

const COLOURS: [RGBColor; 5] = [
    RGBColor(42, 127, 98),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(204, 121, 167),
    RGBColor(110, 110, 110),
];

pub fn lines(path: &Path, [title, x_label, y_label]: [&str; 3], series: &[Series]) -> Result<()> {
    let area = SVGBackend::new(path, (720, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let points = series.iter().flat_map(|(_, points)| points);
    let (right, top) = points.fold((0.0, 0.0), |(right, top): (f64, f64), (x, y)| (right.max(*x), top.max(*y)));
    let mut builder = ChartBuilder::on(&area);
    builder.caption(title, ("sans-serif", 18)).margin(14).x_label_area_size(42).y_label_area_size(58);
    let mut chart = builder.build_cartesian_2d(0.0..right, 0.0..top * 1.4)?;
    chart.configure_mesh().max_light_lines(0).x_desc(x_label).y_desc(y_label).label_style(("sans-serif", 14)).draw()?;
    for ((name, points), colour) in series.iter().zip(COLOURS) {
        let line = LineSeries::new(points.iter().copied(), colour.stroke_width(2));
        chart
            .draw_series(line)?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE).label_font(("sans-serif", 14)).draw()?;
    Ok(area.present()?)
}
