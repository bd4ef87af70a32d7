//! A token's mechanisms as numbers. The safe wrapper drops those that it has no name for, and an
//! inventory must have them all.

use std::io;
use std::path::Path;

use cryptoki_sys::{
    CK_FUNCTION_LIST, CK_MECHANISM_TYPE, CK_RV, CK_SLOT_ID, CK_ULONG, CKR_OK, Pkcs11,
};

const MAX_MECHANISMS: usize = 16_384;

/// The module must already be loaded and initialised.
pub fn pkcs11_mechanisms(module: &Path, slot: u64) -> io::Result<Vec<CK_MECHANISM_TYPE>> {
    let check = |code: CK_RV| match code {
        CKR_OK => Ok(()),
        _ => Err(io::Error::other(format!("PKCS#11 error {code:#x}"))),
    };
    // SAFETY: a module is trusted as a program is, here as in the wrapper that first loaded it.
    let library = unsafe { Pkcs11::new(module) }.map_err(io::Error::other)?;
    let get_functions =
        library.C_GetFunctionList.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
    let mut functions: *mut CK_FUNCTION_LIST = std::ptr::null_mut();
    // SAFETY: it writes one pointer, to a table that lasts as long as the module is loaded.
    check(unsafe { get_functions(&raw mut functions) })?;
    // SAFETY: that pointer is null or points to the table, and `library` keeps the module loaded.
    let list = unsafe { functions.as_ref() }.and_then(|table| table.C_GetMechanismList);
    let list = list.ok_or(io::ErrorKind::Unsupported)?;
    let mut codes: Vec<CK_MECHANISM_TYPE> = vec![0; MAX_MECHANISMS];
    let mut count = MAX_MECHANISMS as CK_ULONG;
    // SAFETY: `codes` has room for `count` of them, and the module writes no more than that.
    check(unsafe { list(slot as CK_SLOT_ID, codes.as_mut_ptr(), &raw mut count) })?;
    codes.truncate(count as usize);
    Ok(codes)
}
