//! The IDs at the start of a fleet's serial numbers, by which one entry revokes many certificates.

use std::fmt;
use std::str::FromStr;

use hex::{FromHex, FromHexError};

use crate::Serial;

/// How the name of each CA that certifies a fleet's nodes starts.
pub(crate) const NODE_CA_PREFIX: &str = "CN=qshield node CA ";

/// The first bytes of every serial that a fleet issues to one node.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct NodeId([u8; 12]);

/// The first half of the ID of every replica that enrolled with one join token.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct JoinTokenId([u8; 6]);

/// What a fleet can revoke.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum SerialPrefix {
    Node(NodeId),
    JoinToken(JoinTokenId),
}

impl NodeId {
    pub fn new(bytes: [u8; 12]) -> Self {
        Self(as_serial_start(bytes))
    }

    pub fn of(serial: &Serial) -> Option<Self> {
        serial.as_bytes().first_chunk().copied().map(Self)
    }

    pub fn join_token(self) -> JoinTokenId {
        JoinTokenId(std::array::from_fn(|index| self.0[index]))
    }

    /// The second half, which tells the replicas of a service apart.
    pub fn instance(self) -> String {
        hex::encode(&self.0[6..])
    }

    /// Either one revokes the node.
    pub fn prefixes(self) -> [SerialPrefix; 2] {
        [SerialPrefix::Node(self), SerialPrefix::JoinToken(self.join_token())]
    }

    /// Twenty bytes, the most that X.509 allows.
    pub(crate) fn serial(self, random: [u8; 8]) -> Vec<u8> {
        [&self.0[..], &random].concat()
    }
}

impl JoinTokenId {
    pub fn new(bytes: [u8; 6]) -> Self {
        Self(as_serial_start(bytes))
    }

    pub fn replica(self, instance: [u8; 6]) -> NodeId {
        NodeId(std::array::from_fn(|index| [self.0, instance][index / 6][index % 6]))
    }
}

/// A serial is positive and loses its leading zeros.
fn as_serial_start<const N: usize>(mut bytes: [u8; N]) -> [u8; N] {
    bytes[0] = bytes[0] & 0x3f | 0x40;
    bytes
}

impl FromStr for NodeId {
    type Err = FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        FromHex::from_hex(text).map(Self)
    }
}

impl FromStr for JoinTokenId {
    type Err = FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        FromHex::from_hex(text).map(Self)
    }
}

impl FromStr for SerialPrefix {
    type Err = FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self::JoinToken).or_else(|_| text.parse().map(Self::Node))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Display for JoinTokenId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Display for SerialPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(id) => id.fmt(f),
            Self::JoinToken(id) => id.fmt(f),
        }
    }
}
