//! One chart of all measures: ours as a share of the peer's.

use std::fmt::Write;

use super::results::{MEASURES, Results, figure};

const LEFT: f64 = 130.0;
const WIDTH: f64 = 380.0;
const TOP: usize = 44;
const ROW: usize = 26;

pub fn draw(results: &Results) -> String {
    let rows: Vec<_> =
        MEASURES.iter().filter_map(|it| Some((it, results.medians(it.key)[0]?, results.medians(it.key)[1]?))).collect();
    let widest = rows.iter().map(|(_, ours, peer)| ours / peer).fold(1.0, f64::max);
    let title = if rows.is_empty() {
        "There is no peer to compare with"
    } else {
        "Ours (green) as a share of the Go agent's (grey). Less is better; the tick is the target."
    };
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='700' height='{}' font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n<text x='10' y='24'>{title}</text>\n",
        TOP + ROW * rows.len() + 4,
    );
    for (at, (measure, ours, peer)) in rows.into_iter().enumerate() {
        let (y, whole) = (TOP + ROW * at, WIDTH / widest);
        let (baseline, bar, tick, right) =
            (y + 14, whole * ours / peer, LEFT + whole / measure.divisor - 2.0, LEFT + WIDTH + 10.0);
        let _ = writeln!(
            svg,
            "<text x='10' y='{baseline}'>{}</text><rect x='{LEFT}' y='{y}' width='{whole:.0}' height='18' fill='#ddd'/>\
             <rect x='{LEFT}' y='{y}' width='{bar:.1}' height='18' fill='#1b7f4b'/><rect x='{tick:.1}' y='{y}' width='2' height='18'/>\
             <text x='{right}' y='{baseline}'>{} against {} {}</text>",
            measure.title,
            figure(ours),
            figure(peer),
            measure.unit,
        );
    }
    svg + "</svg>\n"
}
