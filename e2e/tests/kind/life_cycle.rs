use evenkeel_e2e::{
    api::Kube,
    kind::{Kind, SYSTEM},
    objects::job,
    process::{output, run},
    root,
};

use crate::{armed_task, finish_without_overlap};

/// The values of the release that `make up` installed.
const VALUES: &str = "--values target/values.yaml --wait";

fn helm(kube: &Kube, arguments: &str) -> Result<String, String> {
    output(kube.tool("helm").current_dir(root()).args(arguments.split(' ')), "")
}

/// Puts that release back when dropped, so that a failure here fails no other test.
struct Restorer(Kube);

impl Restorer {
    fn new(kube: &Kube) -> Self {
        let values = helm(kube, &format!("get values evenkeel --output yaml {SYSTEM}")).unwrap();
        std::fs::write(root().join("target/values.yaml"), values).unwrap();
        Self(kube.clone())
    }
}

impl Drop for Restorer {
    fn drop(&mut self) {
        let namespace = format!("apply --filename {}", root().join("manifests/namespace.yaml").display());
        let install = format!("upgrade --install evenkeel charts/evenkeel --take-ownership {VALUES} {SYSTEM}");
        let restored = self.0.try_kubectl(&namespace, "").and_then(|_| helm(&self.0, &install));
        assert!(restored.is_ok() || std::thread::panicking(), "{restored:?}");
    }
}

#[tokio::test]
async fn a_running_job_outlasts_an_upgrade_a_rollback_and_a_reinstall() {
    let kind = Kind::enter("life-cycle").await;
    let (_, standby) = armed_task(&kind, kind.bystander().await).await;
    let restorer = Restorer::new(&kind);
    let upgrade = "upgrade evenkeel charts/evenkeel --reuse-values --set placement.headroom=0.9";
    for step in [upgrade, "rollback evenkeel", "uninstall evenkeel"] {
        helm(&kind, &format!("{step} --wait {SYSTEM}")).unwrap();
    }
    kind.until_no_finalizers().await;
    assert!(kind.status("job").await.is_some(), "the job is kept");

    // The Service gets a new address, which the shims must learn.
    drop(restorer);
    kind.until_whole().await;
    let primary = kind.until_protected("job").await.0;
    kind.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    kind.ticks.until_tick("work", primary.number, 0.0).await;
    assert_eq!(finish_without_overlap(&kind, standby.number).await.failovers, 1);

    start_job(&kind).await;
    kind.kubectl(&format!("delete namespace {} --timeout 2m", kind.namespace));
}

#[tokio::test]
async fn it_runs_under_any_name_and_without_helm_and_leaves_no_namespace_stuck() {
    let kind = Kind::enter("other-installs").await;
    let _restorer = Restorer::new(&kind);
    helm(&kind, &format!("uninstall evenkeel --wait {SYSTEM}")).unwrap();

    let odd = "--namespace 123";
    helm(&kind, &format!("install 1.2 charts/evenkeel --create-namespace --take-ownership {VALUES} {odd}")).unwrap();
    let first = Kube { namespace: format!("{}-first", kind.namespace), ..kind.clone() };
    first.kubectl(&format!("create namespace {}", first.namespace));
    start_job(&first).await;
    helm(&kind, &format!("uninstall 1.2 --wait {odd}")).unwrap();
    first.kubectl(&format!("delete namespace 123 {} --timeout 2m", first.namespace));

    let manifests = |verb| run(kind.tool("kubectl").current_dir(root()).args([verb, "-f", "manifests/install.yaml"]));
    manifests("apply");
    start_job(&kind).await;
    manifests("delete");
    run(kind.tool("evenkeel").arg("release-pods"));
    kind.kubectl(&format!("delete namespace {} --timeout 2m", kind.namespace));
}

/// Returns once both of its shims report.
async fn start_job(kube: &Kube) {
    kube.apply(&job("running", "tasks: [{name: a, command: [sleep, '600']}]"));
    kube.until_protected("running").await;
}
