//! JSON schemas of the types that are serialised as text.

// `Range` is the schema's published name.
use crate::protection::IpNetwork as Range;
use crate::{Time, Zone};

#[macro_export]
macro_rules! impl_text_schema {
    ($($type:ty => $schema:tt),*) => {$(
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}

impl_text_schema! {
    Time => { "type": "string", "format": "date-time" },
    Zone => { "type": "string", "examples": ["Asia/Shanghai"] },
    Range => { "type": "string", "examples": ["192.0.2.1", "2001:db8::/32"] }
}
