//! Reads disruption budgets, for credentials that may not leave that to the API server.

use std::collections::BTreeMap;

use agent::cluster::{Api, Resource, Selector};
use anyhow::{Context, Result};
use serde_json::Value;

use crate::objects::{DisruptionBudget, DrainedPod};

/// How many Pods the tightest of this Pod's budgets lets go; `None` if it has none.
pub async fn allowance(in_its_namespace: &Api, pod: &DrainedPod) -> Result<Option<u64>> {
    let budgets = in_its_namespace.list::<DisruptionBudget>(&Selector::everything()).await;
    let budgets = budgets.context("cannot list the disruption budgets")?;
    let own = budgets.iter().filter(|budget| selects(&budget.spec["selector"], &pod.metadata().labels));
    Ok(own.map(|budget| budget.status["disruptionsAllowed"].as_u64().unwrap_or(0)).min())
}

fn selects(selector: &Value, labels: &BTreeMap<String, String>) -> bool {
    let holds = |rule: &Value| {
        let value = labels.get(rule["key"].as_str().unwrap_or_default());
        let is_listed =
            rule["values"].as_array().into_iter().flatten().any(|listed| value.is_some_and(|it| listed == it));
        match rule["operator"].as_str() {
            Some("In") => is_listed,
            Some("NotIn") => !is_listed,
            Some("DoesNotExist") => value.is_none(),
            _ => value.is_some(),
        }
    };
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    selector.is_object()
        && pairs.all(|(key, wanted)| labels.get(key).is_some_and(|value| wanted == value))
        && selector["matchExpressions"].as_array().into_iter().flatten().all(holds)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_empty_selector_takes_all_and_a_missing_one_none() {
        let rule = |key: &str, operator: &str| json!({"matchExpressions": [{"key": key, "operator": operator, "values": ["1"]}]});
        let labels = BTreeMap::from([("a".to_owned(), "1".to_owned())]);
        let taking = [
            json!({}),
            json!({"matchLabels": {"a": "1"}}),
            rule("a", "In"),
            rule("b", "NotIn"),
            rule("b", "DoesNotExist"),
        ];
        let leaving =
            [Value::Null, json!({"matchLabels": {"a": "2"}}), rule("b", "In"), rule("a", "NotIn"), rule("b", "Exists")];
        assert_eq!(
            (taking.map(|it| selects(&it, &labels)), leaving.map(|it| selects(&it, &labels))),
            ([true; 5], [false; 5])
        );
    }
}
