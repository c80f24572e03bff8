// Command capi-extension is a Cluster API Runtime Extension that upgrades Kubernetes on kubeadm Machines in place,
// without SSH. See docs/in-place.md.
package main

import (
	"context"
	"log/slog"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/api/runtime/catalog"
	hooks "sigs.k8s.io/cluster-api/api/runtime/hooks/v1alpha1"
	"sigs.k8s.io/cluster-api/exp/runtime/server"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/examples/internal/monitoring"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const usage = `capi-extension --image IMAGE --install-kubeadm SCRIPT --install-kubelet SCRIPT [flags]

Serves Cluster API's hooks CanUpdateMachine, CanUpdateMachineSet, UpdateMachine and
GenerateUpgradePlan over HTTPS (see install.yaml). To update a Machine, it runs
"capi-extension patch-etcd|prepare|kubelet" from IMAGE in privileged pods on the nodes.`

var (
	listenAddress   = pflag.String("listen", ":9443", "`host:port` at which to serve the hooks")
	certDirectory   = pflag.String("cert-dir", "/etc/capi-extension", "`directory` with tls.crt and tls.key")
	clientCA        = pflag.String("client-ca", "", "`name` of a CA file in --cert-dir; if set, callers need a client certificate")
	image           = pflag.String("image", "", "`image` whose entry point is this program")
	releaseTexts    = pflag.StringSlice("releases", nil, "`versions` from which an upgrade plan takes its intermediate releases")
	dryRun          = pflag.Bool("dry-run", false, "accept no Machine for an in-place update, and only log which could be updated")
	deleteEmptyDirs = pflag.Bool("delete-emptydir-data", false, "evict pods whose emptyDir volumes are then deleted")
	deleteBarePods  = pflag.Bool("delete-bare-pods", false, "evict pods that no controller will recreate")
	metricsAddress  = monitoring.AddFlag()
	loadConfig      = kubeconfig.AddFlags()
)

func main() {
	pflag.CommandLine.AddFlagSet(nodeFlags)
	cli.Main(usage, run)
}

func run(ctx context.Context, args []string) error {
	switch {
	case strings.TrimSpace(*installKubeadm) == "" || strings.TrimSpace(*installKubelet) == "":
		return cli.Usagef("--install-kubeadm and --install-kubelet are required")
	case !path.IsAbs(*stateDirectory) || *patches != "" && !path.IsAbs(*patches):
		return cli.Usagef("--state-dir and --patches-dir must be absolute paths, got %q and %q", *stateDirectory, *patches)
	case len(args) == 3 && slices.Contains([]string{stagePatchEtcd, stagePrepare, stageKubelet}, args[0]):
		return runOnNode(ctx, args[0], args[1], args[2])
	case len(args) > 0 || *image == "":
		return cli.Usagef("expected --image and no arguments, got %q and %q", *image, args)
	}
	// An invalid option would otherwise fail only after a Machine has been accepted. The version is arbitrary.
	if err := (kubeadm.Node{Options: newOptions(skew.Version{Major: 1, Minor: 37})}).Validate(); err != nil {
		return cli.Usagef("--state-dir or --etcd-patch-image: %v", err)
	}
	listenHost, portText, _ := net.SplitHostPort(*listenAddress)
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return cli.Usagef("--listen must be host:port, got %q", *listenAddress)
	}
	e := &extension{logger: slog.New(slog.NewTextHandler(os.Stdout, nil))}
	defer e.runner.Close()
	for _, text := range *releaseTexts {
		release, err := skew.ParseKubernetes(text)
		if err != nil || release.MinorOnly {
			return cli.Usagef("--releases must list versions such as v1.36.8, got %q", text)
		}
		e.releases = append(e.releases, release)
	}
	config, err := loadConfig()
	if err != nil {
		return err
	}
	config.QPS = -1 // With many concurrent updates, a client-side limit would delay the hooks and the Leases' renewals.
	if e.management, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	if e.objects, err = dynamic.NewForConfig(config); err != nil {
		return err
	}
	if e.recorder, err = monitoring.Serve(ctx, *metricsAddress, e.checkHealth); err != nil {
		return err
	}
	log.SetLogger(logr.FromSlogHandler(e.logger.Handler()))
	return e.serve(ctx, server.Options{Host: listenHost, Port: int(port), CertDir: *certDirectory, ClientCAName: *clientCA})
}

// checkHealth fails if the management cluster is unreachable or rejects this replica's credentials.
func (e *extension) checkHealth(ctx context.Context) error {
	return e.management.Discovery().RESTClient().Get().AbsPath("/apis", clusterv1.GroupVersion.String()).Do(ctx).Error()
}

// serve runs Cluster API's server until ctx ends. Every hook has the default timeout of 10 seconds.
func (e *extension) serve(ctx context.Context, options server.Options) error {
	options.Catalog = catalog.New()
	if err := hooks.AddToCatalog(options.Catalog); err != nil {
		return err
	}
	hookServer, err := server.New(options)
	if err != nil {
		return err
	}
	for _, handler := range []server.ExtensionHandler{
		{Name: "can-update-machine", Hook: hooks.CanUpdateMachine, HandlerFunc: e.canUpdateMachine},
		{Name: "can-update-machine-set", Hook: hooks.CanUpdateMachineSet, HandlerFunc: e.canUpdateMachineSet},
		{Name: "update-machine", Hook: hooks.UpdateMachine, HandlerFunc: e.updateMachine},
		{Name: "generate-upgrade-plan", Hook: hooks.GenerateUpgradePlan, HandlerFunc: e.generateUpgradePlan},
	} {
		if err := hookServer.AddExtensionHandler(handler); err != nil {
			return err
		}
	}
	return hookServer.Start(ctx)
}
