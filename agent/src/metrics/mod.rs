//! Prometheus metrics. What has to outlive a restart is read from the disk at each scrape; the rest is noted here.

mod scraper;
pub mod text;

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use http::{HeaderMap, Method, header::DATE};
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};

pub use self::scraper::Scraper;
use crate::apply::history::Tally;

/// What this process has seen.
#[derive(Default)]
struct Noted {
    /// By method and status; none if no answer came.
    api_requests: BTreeMap<(String, Option<u16>), u64>,
    clock_offset: Option<SignedDuration>,
    good_pulls: Tally,
    failed_pulls: Tally,
    config_state: Option<&'static str>,
    drift: Option<usize>,
}

fn noted() -> MutexGuard<'static, Noted> {
    static NOTED: LazyLock<Mutex<Noted>> = LazyLock::new(Mutex::default);
    NOTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes the reason of the Node's condition, or what it will be.
pub fn config_state(reason: Option<&'static str>) {
    noted().config_state = reason;
}

/// Notes how many files and units differ from the config.
pub fn drift(findings: usize) {
    noted().drift = Some(findings);
}

/// Counts and times a pull.
pub async fn pull<T, E>(pull: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let started = Instant::now();
    let outcome = pull.await;
    let noted = &mut *noted();
    let tally = if outcome.is_ok() { &mut noted.good_pulls } else { &mut noted.failed_pulls };
    tally.add(started.elapsed());
    outcome
}

/// How far our clock was ahead of the API server's at its last answer.
pub fn clock_offset() -> Option<SignedDuration> {
    noted().clock_offset
}

/// A request to the API server. It is counted when it is dropped, so also if its deadline cuts it short.
pub struct ApiRequest((String, Option<u16>));

impl ApiRequest {
    /// One that is about to be sent.
    pub fn begin(method: &Method) -> Self {
        Self((method.to_string(), None))
    }

    /// Notes the head of its answer.
    pub fn answered(mut self, code: u16, headers: &HeaderMap) {
        self.0.1 = Some(code);
        noted().clock_offset = offset_from(headers, Timestamp::now());
    }
}

impl Drop for ApiRequest {
    fn drop(&mut self) {
        *noted().api_requests.entry(std::mem::take(&mut self.0)).or_default() += 1;
    }
}

fn offset_from(headers: &HeaderMap, now: Timestamp) -> Option<SignedDuration> {
    Some(now.duration_since(DateTimeParser::new().parse_timestamp(headers.get(DATE)?.as_bytes()).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_is_compared_with_the_date_of_an_answer() {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        for (date, offset) in
            [("Mon, 31 Dec 2029 23:58:00 GMT", Some(120)), ("Tue, 01 Jan 2030 01:00:00 GMT", Some(-3600)), ("x", None)]
        {
            let headers = HeaderMap::from_iter([(DATE, date.parse().unwrap())]);
            assert_eq!(offset_from(&headers, now).map(|offset| offset.as_secs()), offset);
        }
    }
}
