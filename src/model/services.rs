//! Which pods each Service selects.

use foldhash::HashMap;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use super::{Labels, Name, Pod};

/// A namespace and a name.
pub type ServiceKey = (Name, Name);

/// Selectors by namespace and name. A Service without one selects nothing, and is not kept.
#[derive(Clone, Debug, Default)]
pub struct Services(HashMap<Name, HashMap<Name, Labels>>);

impl Services {
    pub fn key(service: &Service) -> ServiceKey {
        (service.namespace().as_deref().unwrap_or("default").into(), service.name_any().into())
    }

    pub fn keys(&self) -> impl Iterator<Item = ServiceKey> {
        self.0.iter().flat_map(|(namespace, all)| all.keys().map(|name| (namespace.clone(), name.clone())))
    }

    pub fn put(&mut self, service: Service) {
        let key = Self::key(&service);
        match service.spec.and_then(|spec| spec.selector).filter(|selector| !selector.is_empty()) {
            Some(selector) => drop(self.0.entry(key.0).or_default().insert(key.1, selector)),
            None => self.remove(&key),
        }
    }

    pub fn remove(&mut self, (namespace, name): &ServiceKey) {
        let Some(services) = self.0.get_mut(namespace) else { return };
        services.remove(name);
        if services.is_empty() {
            self.0.remove(namespace);
        }
    }

    /// The joint selector of the Services that select the pod.
    pub fn selector_of(&self, pod: &Pod) -> Labels {
        let selectors = self.0.get(&pod.namespace).into_iter().flat_map(HashMap::values);
        selectors.filter(|selector| pod.has_labels(selector)).flat_map(Labels::clone).collect()
    }
}
