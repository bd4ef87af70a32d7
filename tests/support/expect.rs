//! Assertions on messages and on JSON, and ways to read that JSON.

use serde_json::Value;

#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}

/// The object has each of these fields, with these values.
#[track_caller]
pub fn logged(line: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(line.get(name), Some(value), "{name} in {line}");
    }
}

/// The access log line has this outcome, and a reason with this text in it.
#[track_caller]
pub fn assert_reason(line: &Value, outcome: &str, part: &str) {
    let has_part = line["reason"].as_str().is_some_and(|reason| reason.contains(part));
    assert!(line["outcome"] == outcome && has_part, "no {outcome} with {part:?} in {line}");
}

#[track_caller]
pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().unwrap().iter()
}

/// One field of each item in a list.
pub fn column(list: &Value, field: &str) -> Value {
    items(list).map(|item| item[field].clone()).collect()
}

/// The same, as text.
pub fn each(list: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    items(list).map(|item| text(&item[field])).collect()
}

/// A later version may add fields.
#[track_caller]
pub fn assert_holds(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(name, value)| assert_holds(&now[name], value, &format!("{place}.{name}"))),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{place}");
            for (index, item) in items.iter().enumerate() {
                assert_holds(&now[index], item, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

/// A scan's findings, without what each version works out afresh: advice, verdicts and their order.
pub fn observed(mut scan: Value) -> Value {
    let findings = scan["findings"].as_array_mut().unwrap();
    assert!(!findings.is_empty());
    for finding in &mut *findings {
        for derived in ["profiles", "advice", "command"] {
            finding.as_object_mut().unwrap().remove(derived);
        }
    }
    findings.sort_by_key(|one| one["fingerprint"].to_string());
    scan["findings"].take()
}
