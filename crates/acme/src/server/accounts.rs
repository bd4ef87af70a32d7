//! Making, finding and changing accounts.

use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::header::LOCATION;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;
use zeroize::Zeroizing;

use super::folder::{Account, KeyName};
use super::jws::{Jwk, Jws};
use super::problem::{Problem, Result};
use super::state::{Accounts, Caller, Reply, State, new_id};
use crate::protocol::decode;

const MAX_ACCOUNTS: usize = 100_000;
const MAX_ACCOUNTS_PER_KEY: usize = 10_000;
const MAX_CONTACTS: usize = 4;
const MAX_CONTACT_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AccountRequest {
    contact: Option<Vec<String>>,
    status: Option<String>,
    only_return_existing: Option<bool>,
    external_account_binding: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeyChange {
    account: String,
    old_key: Jwk,
}

impl State {
    /// Verifies a request that names its account.
    pub(super) fn caller(&self, request: &Jws) -> Result<Caller> {
        let url = request.header.kid.as_deref();
        let url = url.ok_or_else(|| Problem::malformed("this request takes kid, not jwk"))?;
        let id = url.strip_prefix(&self.url("account/")).unwrap_or_default();
        let account = self.accounts.lock().by_id.get(id).cloned();
        let account = account
            .ok_or_else(|| Problem::new("accountDoesNotExist", "there is no such account"))?;
        request.verify(&account.jwk)?;
        self.in_good_standing(id.to_owned(), account)
    }

    fn in_good_standing(&self, id: String, account: Account) -> Result<Caller> {
        if account.is_deactivated {
            return Err(Problem::unauthorized("the account is deactivated")
                .with_status(StatusCode::UNAUTHORIZED));
        }
        let key = self.folder.key(&account.key_name).map_err(Problem::internal)?;
        match key.filter(|key| key.digest() == account.key_digest) {
            Some(key) => Ok(Caller { id, account, key }),
            // This kind has clients register again, which takes a key that is still good.
            None => Err(Problem::new(
                "accountDoesNotExist",
                format_args!(
                    "the account ended when its binding key {} was removed",
                    account.key_name
                ),
            )),
        }
    }

    /// `jwk` has signed the request.
    pub(super) fn new_account(&self, request: &Jws, jwk: &Jwk) -> Result<Reply> {
        let asked: AccountRequest = request.payload()?;
        let mut accounts = self.accounts.lock();
        let known = accounts.by_thumbprint.get(&jwk.thumbprint()).cloned();
        if let Some(id) = &known {
            match self.in_good_standing(id.clone(), accounts.by_id[id].clone()) {
                Err(problem) if problem.kind == "accountDoesNotExist" => {}
                standing => {
                    return standing.map(|caller| self.describe_account(id, &caller.account, None));
                }
            }
        }
        if asked.only_return_existing == Some(true) {
            return Err(Problem::new("accountDoesNotExist", "no account has this key"));
        }
        let binding = asked.external_account_binding;
        let (key_name, key_digest) = self.check_binding(binding.as_ref(), request, jwk)?;
        accounts.check_room(&key_digest)?;
        let contact = checked(asked.contact.unwrap_or_default())?;
        let account =
            Account { jwk: jwk.clone(), key_name, key_digest, contact, is_deactivated: false };
        let id = known.map_or_else(new_id, Ok)?;
        self.save(&mut accounts, &id, &account)?;
        info!("made the account {id} under the binding key {}", account.key_name);
        Ok(self.describe_account(&id, &account, binding).status(StatusCode::CREATED))
    }

    /// Gives the binding key's name and digest.
    fn check_binding(
        &self,
        binding: Option<&Value>,
        outer: &Jws,
        jwk: &Jwk,
    ) -> Result<(KeyName, String)> {
        let required =
            "this CA needs external account binding; get a key from `qshield ca acme add-key`";
        let binding = binding.ok_or_else(|| Problem::new("externalAccountRequired", required))?;
        let binding = Jws::parse(binding.to_string().as_bytes())?;
        if binding.header.url != outer.header.url
            || binding.header.nonce.is_some()
            || binding.payload::<Jwk>()? != *jwk
        {
            return Err(Problem::malformed(
                "the external account binding isn't for this key and URL",
            ));
        }
        let wrong =
            || Problem::unauthorized("the external account binding's key ID or HMAC key is wrong");
        let name: KeyName =
            binding.header.kid.as_ref().and_then(|id| id.parse().ok()).ok_or_else(wrong)?;
        let key = self.folder.key(&name).map_err(Problem::internal)?.ok_or_else(wrong)?;
        let secret = decode(&key.secret).map(Zeroizing::new).filter(|secret| !secret.is_empty());
        secret
            .filter(|secret| binding.has_mac_of(secret))
            .map(|_| (name, key.digest()))
            .ok_or_else(wrong)
    }

    pub(super) fn update_account(&self, request: &Jws, caller: &Caller) -> Result<Reply> {
        if request.is_empty() {
            return Ok(self.describe_account(&caller.id, &caller.account, None));
        }
        let asked: AccountRequest = request.payload()?;
        let contact = asked.contact.map(checked).transpose()?;
        self.change(caller, |_, account| {
            account.is_deactivated = asked.status.as_deref() == Some("deactivated");
            account.contact = contact.unwrap_or_else(|| account.contact.clone());
            Ok(())
        })
    }

    pub(super) fn change_key(&self, request: &Jws, caller: &Caller) -> Result<Reply> {
        let inner = Jws::parse(request.payload::<Value>()?.to_string().as_bytes())?;
        let new = inner
            .header
            .jwk
            .clone()
            .ok_or_else(|| Problem::malformed("the inner JWS needs jwk"))?;
        inner.verify(&new)?;
        let KeyChange { account, old_key } = inner.payload()?;
        if inner.header.url != request.header.url
            || inner.header.nonce.is_some()
            || request.header.kid != Some(account)
            || old_key != caller.account.jwk
        {
            return Err(Problem::malformed(
                "the inner JWS isn't for this account, key and URL, or has a nonce",
            ));
        }
        self.change(caller, |accounts, account| {
            if let Some(id) = accounts.by_thumbprint.get(&new.thumbprint()) {
                return Err(Problem::malformed("an account already has that key")
                    .with_status(StatusCode::CONFLICT)
                    .with_header(LOCATION, self.url(format_args!("account/{id}"))));
            }
            account.jwk = new;
            Ok(())
        })
    }

    pub(super) fn list_orders(&self, caller: &Caller) -> Reply {
        let ids = self.orders.lock().ids_of(&caller.id, SystemTime::now());
        Reply::json(
            &json!({ "orders": Vec::from_iter(ids.iter().map(|id| self.url(format_args!("order/{id}")))) }),
        )
    }

    /// A request under an old key mustn't undo a key change or a deactivation that overtook it.
    fn change(
        &self,
        caller: &Caller,
        edit: impl FnOnce(&Accounts, &mut Account) -> Result<()>,
    ) -> Result<Reply> {
        let mut accounts = self.accounts.lock();
        let current = accounts.by_id.get(&caller.id);
        let current = current.filter(|it| it.jwk == caller.account.jwk && !it.is_deactivated);
        let mut account = current
            .cloned()
            .ok_or_else(|| Problem::unauthorized("the account has just changed"))?;
        edit(&accounts, &mut account)?;
        self.save(&mut accounts, &caller.id, &account)?;
        Ok(self.describe_account(&caller.id, &account, None))
    }

    fn save(&self, accounts: &mut Accounts, id: &str, account: &Account) -> Result<()> {
        self.folder.keep_account(id, account).map_err(Problem::internal)?;
        accounts.put(id.to_owned(), account.clone());
        Ok(())
    }

    /// A new account repeats its `binding`, to show that it was checked.
    fn describe_account(&self, id: &str, account: &Account, binding: Option<Value>) -> Reply {
        let url = self.url(format_args!("account/{id}"));
        let status = if account.is_deactivated { "deactivated" } else { "valid" };
        let mut body = json!({ "status": status, "contact": account.contact, "orders": format!("{url}/orders") });
        if let Some(binding) = binding {
            body["externalAccountBinding"] = binding;
        }
        Reply::json(&body).header(LOCATION, url)
    }
}

impl Accounts {
    fn check_room(&self, key_digest: &str) -> Result<()> {
        let of_key = self.by_id.values().filter(|one| one.key_digest == key_digest).count();
        if of_key < MAX_ACCOUNTS_PER_KEY && self.by_id.len() < MAX_ACCOUNTS {
            return Ok(());
        }
        let detail = format!(
            "a binding key may have {MAX_ACCOUNTS_PER_KEY} accounts, and the CA {MAX_ACCOUNTS}; keep a host's account between runs"
        );
        Err(Problem::rate_limited(detail, Duration::from_hours(1)))
    }
}

fn checked(contacts: Vec<String>) -> Result<Vec<String>> {
    if contacts.len() > MAX_CONTACTS || contacts.iter().any(|one| one.len() > MAX_CONTACT_BYTES) {
        let limits =
            format!("give up to {MAX_CONTACTS} contacts of up to {MAX_CONTACT_BYTES} bytes");
        return Err(Problem::new("invalidContact", limits));
    }
    Ok(contacts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_are_limited_for_each_key_and_in_all() {
        let (mut accounts, jwk) =
            (Accounts::default(), serde_json::from_str::<Jwk>(r#"{"kty":""}"#).unwrap());
        for key in 0..MAX_ACCOUNTS / MAX_ACCOUNTS_PER_KEY {
            let (key_name, key_digest) = ("k".parse().unwrap(), key.to_string());
            accounts.check_room(&key_digest).unwrap();
            let account = Account {
                jwk: jwk.clone(),
                key_name,
                key_digest,
                contact: Vec::new(),
                is_deactivated: false,
            };
            accounts.by_id.extend(
                (0..MAX_ACCOUNTS_PER_KEY).map(|id| (format!("{key} {id}"), account.clone())),
            );
            assert!(accounts.check_room(&key.to_string()).is_err());
        }
        assert!(accounts.check_room("another").is_err());
    }
}
