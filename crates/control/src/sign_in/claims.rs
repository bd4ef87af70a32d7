//! Who a provider says that someone is, and what role that gives them.

use qshield_base::text::sanitize;
use qshield_fleet::api::Role;
use serde_json::Value;

/// `name` may also be a path, such as `realm_access.roles`.
pub(super) fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
}

pub(super) fn groups<'a>(claims: &'a Value, name: &str) -> &'a [Value] {
    match claim(claims, name) {
        Value::Array(groups) => groups,
        one @ Value::String(_) => std::slice::from_ref(one),
        _ => &[],
    }
}

pub(super) fn role_of(claims: &Value, claim: &str, roles: &[(String, Role)]) -> Option<Role> {
    let groups = groups(claims, claim);
    let has = |role: &Role| {
        roles.iter().any(|(group, given)| given == role && groups.iter().any(|own| own == group))
    };
    [Role::Administrator, Role::ReadOnly].into_iter().find(has)
}

/// For the audit log. People can often choose their user name and an unverified address, so the subject stands in.
pub(super) fn display_name(claims: &Value) -> String {
    let subject = claims["sub"].as_str().unwrap_or_default();
    let name = match claims["email"].as_str().or(claims["preferred_username"].as_str()) {
        Some(email) if claims["email_verified"] == true && claims["email"] == email => {
            email.to_owned()
        }
        Some(chosen) if chosen != subject => format!("{}, subject {subject}", sanitize(chosen, 64)),
        _ => subject.to_owned(),
    };
    sanitize(&name, 200)
}
