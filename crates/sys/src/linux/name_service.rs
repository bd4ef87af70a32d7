//! Name lookups in a statically linked program.

/// Has glibc use only `/etc/hosts`, DNS and `/etc/passwd`, whose code it carries. Otherwise it would load the
/// modules that `/etc/nsswitch.conf` names, and those of another glibc release crash a static program.
/// Call it before any lookup.
pub fn use_built_in_name_services() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        let databases = [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"services", c"files")];
        for (database, services) in databases {
            // SAFETY: it only reads the two strings. It fails only for a database that it doesn't know.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
