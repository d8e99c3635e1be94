//! Amounts of CPU, memory and everything else that a node offers and a pod requests.

use std::{
    fmt,
    ops::{AddAssign, SubAssign},
};

use serde::{Deserialize, Deserializer, de};

use super::{Name, Quantity};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Cpu,
    Memory,
    /// Ephemeral storage, huge pages, GPUs and the like.
    Other(Name),
    Pods,
}

impl Resource {
    /// In the unit of [`Resources`].
    pub fn amount(&self, quantity: Quantity) -> i64 {
        if *self == Self::Cpu { quantity.thousandths() } else { quantity.units() }
    }
}

impl From<&str> for Resource {
    fn from(name: &str) -> Self {
        match name {
            "cpu" => Self::Cpu,
            "memory" => Self::Memory,
            "pods" => Self::Pods,
            other => Self::Other(other.into()),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pods => "pods",
            Self::Other(name) => name,
        })
    }
}

/// CPU is in thousandths of a core, and everything else in whole units.
///
/// Sums wrap rather than saturate, so that removing a pod always undoes adding it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub pods: i64,
    others: Vec<(Name, i64)>,
}

impl Resources {
    #[inline]
    pub fn get(&self, resource: &Resource) -> i64 {
        match resource {
            Resource::Cpu => self.cpu,
            Resource::Memory => self.memory,
            Resource::Pods => self.pods,
            Resource::Other(name) => self.other(name),
        }
    }

    pub fn set(&mut self, resource: &Resource, amount: i64) {
        *match resource {
            Resource::Cpu => &mut self.cpu,
            Resource::Memory => &mut self.memory,
            Resource::Pods => &mut self.pods,
            Resource::Other(name) => self.other_mut(name),
        } = amount;
    }

    /// The resources that have an amount above zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, i64)> {
        let fixed = [(Resource::Cpu, self.cpu), (Resource::Memory, self.memory), (Resource::Pods, self.pods)];
        let others = self.others.iter().map(|(name, amount)| (Resource::Other(name.clone()), *amount));
        fixed.into_iter().chain(others).filter(|(_, amount)| *amount > 0)
    }

    /// Raises each amount to at least `other`'s.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, i64::max);
    }

    pub fn scaled(&self, factor: f64) -> Self {
        let mut scaled = Self::default();
        scaled.combine(self, |_, amount| (amount as f64 * factor) as i64);
        scaled
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(i64, i64) -> i64) {
        self.cpu = operation(self.cpu, other.cpu);
        self.memory = operation(self.memory, other.memory);
        self.pods = operation(self.pods, other.pods);
        for (name, amount) in &other.others {
            let own = self.other_mut(name);
            *own = operation(*own, *amount);
        }
    }

    fn other(&self, name: &str) -> i64 {
        self.others.iter().find(|(known, _)| **known == *name).map_or(0, |(_, amount)| *amount)
    }

    fn other_mut(&mut self, name: &Name) -> &mut i64 {
        let index = self.others.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.others.push((name.clone(), 0));
            self.others.len() - 1
        });
        &mut self.others[index].1
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, i64::wrapping_add);
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, i64::wrapping_sub);
    }
}

/// A map of quantities as the API writes it. Unlike [`Resources`], it tells a missing entry from a zero.
#[derive(Clone, Debug, Default)]
pub struct ResourceList(Vec<(Resource, i64)>);

impl ResourceList {
    pub fn has(&self, resource: &Resource) -> bool {
        self.0.iter().any(|(listed, _)| listed == resource)
    }

    /// `base`, with the listed amounts in place of its own.
    pub fn over(&self, mut base: Resources) -> Resources {
        for (resource, amount) in &self.0 {
            base.set(resource, *amount);
        }
        base
    }
}

impl<'de> Deserialize<'de> for ResourceList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = ResourceList;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map of resource names to quantities")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<ResourceList, A::Error> {
                let mut list = Vec::new();
                while let Some((name, quantity)) = map.next_entry::<String, Quantity>()? {
                    let resource = Resource::from(name.as_str());
                    let amount = resource.amount(quantity);
                    list.push((resource, amount));
                }
                Ok(ResourceList(list))
            }
        }

        deserializer.deserialize_map(Visitor)
    }
}
