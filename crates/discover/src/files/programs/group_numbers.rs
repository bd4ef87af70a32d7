//! Finds a list of OpenSSL groups that is given by number, and so leaves no string in a program.
//!
//! `SSL_CTX_set1_groups` and its relatives are macros for `SSL_CTX_ctrl(context, 91, count, list)`.
//! The command alone proves nothing, since `strchr(text, '[')` loads 91 into the same register.

use crate::pattern::Pattern;

/// How far apart a compiler may put the instructions that load the command and the count.
const NEAR_BYTES: usize = 32;
const X86_64: &[u8] = &[0x3e, 0];
const ARM64: &[u8] = &[0xb7, 0];

/// `mov esi, 91` or `push 91; pop rsi` on x86-64, and `mov w1, #91` on Arm64.
static COMMAND: Pattern = Pattern::new(r"\xbe\x5b\x00\x00\x00|\x6a\x5b\x5e|\x61\x0b\x80\x52");
/// The same instructions for the third argument, with a count of up to 31.
static COUNT: Pattern = Pattern::new(
    r"\xba[\x01-\x1f]\x00\x00\x00|\x6a[\x01-\x1f]\x5a|[\x02\x22\x42\x62\x82\xa2\xc2\xe2][\x00-\x03]\x80[\x52\xd2]",
);

/// Whether the patterns cover the processor of the ELF file that starts so.
pub(super) fn can_be_found(head: &[u8]) -> bool {
    matches!(head.get(18..20), Some(X86_64 | ARM64))
}

pub(super) fn are_in(code: &[u8]) -> bool {
    COMMAND.find_iter(code).any(|command| {
        let end = code.len().min(command.end() + NEAR_BYTES);
        COUNT.is_match(&code[command.start().saturating_sub(NEAR_BYTES)..end])
    })
}
