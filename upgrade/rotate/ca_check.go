package rotate

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// checkCA is the preflight of one CA.
func checkCA(ctx context.Context, r Rotation, credential Credential, isNew bool) error {
	err := r.forEachLayout(ctx, credential, func(l caLayout) error { return l.checkFiles(ctx, credential) })
	if err == nil {
		err = checkClocks(ctx, r.selectMachines(credential))
	}
	if err == nil && isNew {
		err = r.checkCurrentCA(ctx, credential)
	}
	if err == nil && isNew && credential == EtcdCA {
		err = r.checkStackedEtcd(ctx)
	}
	if classified := upgrade.AsError(err); classified != nil && classified.Class == upgrade.Failed { // Nothing has changed yet.
		return &upgrade.Error{Class: upgrade.Invalid, Reason: classified.Reason, Hint: classified.Hint, Cause: err}
	}
	return err
}

// checkClocks rejects machines that would not accept each other's new certificates, which each dates by its own clock.
func checkClocks(ctx context.Context, machines []kubeadm.Machine) error {
	var mu sync.Mutex
	var clocks pki.ClockSkew
	var skew time.Duration
	err := forEachMachine(machines, func(m kubeadm.Machine) error {
		started := time.Now()
		reading, err := pki.ReadClock(ctx, m.Host)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			skew = clocks.Add(reading, started)
		}
		return err
	})
	if err == nil && skew > pki.BackdateDuration {
		return upgrade.Invalidf(ReasonNotRotatable, "the nodes' clocks differ by %s", skew.Round(time.Second)).
			WithHint("synchronise the clocks")
	}
	return err
}

// checkFiles rejects a machine with a file that the rotation cannot parse, or without the CA's key.
func (l caLayout) checkFiles(ctx context.Context, credential Credential) error {
	if l.isControlPlane() {
		if credential == EtcdCA && l.flags[etcd] == nil {
			return upgrade.Invalidf(ReasonNotRotatable, "the node has no manifest for etcd, so etcd is external")
		}
		if hasKey, err := pki.HasCAKey(ctx, l.Host, l.caPath); err != nil {
			return err
		} else if !hasKey {
			return upgrade.Invalidf(ReasonNotRotatable, "the CA's key does not exist").On(l.caPath + ".key").
				WithHint("copy the key to every control-plane node; an external CA must be rotated by its owner")
		}
	}
	_, err := l.listBundleChanges(ctx, func(bundle []*x509.Certificate) []*x509.Certificate { return bundle })
	for _, leafPath := range l.leafPaths {
		_, leafErr := pki.LoadCredential(ctx, l.Host, leafPath)
		err = errors.Join(err, leafErr)
	}
	return err
}

// checkCurrentCA rejects a CA that differs between the nodes, or that a self-signed CA cannot replace.
func (r Rotation) checkCurrentCA(ctx context.Context, credential Credential) error {
	var first *x509.Certificate
	for _, m := range r.ControlPlanes {
		l, err := r.observeLayout(ctx, m, credential)
		if err != nil {
			return err
		}
		current, err := pki.LoadIssuer(ctx, l.Host, l.caPath)
		if first = cmp.Or(first, current.Certificate); err == nil {
			err = l.checkReplaceable(ctx, current, first)
		}
		if err == nil && credential == ClusterCA {
			err = l.checkSigner(ctx, current)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", m.Name, err)
		}
	}
	_, err := r.fetchValidityPeriods(ctx)
	return err
}

// checkReplaceable checks the node's CA. expected is that of the first node.
func (l caLayout) checkReplaceable(ctx context.Context, current pki.Issuer, expected *x509.Certificate) error {
	ca, subject := current.Certificate, l.caPath+".crt"
	switch {
	case !isSameCA(expected)(ca):
		return upgrade.Invalidf(diagnose.ReasonCADiffers, "the CA differs from that of the first control-plane node").On(subject)
	case !current.HasIssued(ca):
		return upgrade.Invalidf(ReasonNotRotatable, "the CA is an intermediate of %q", ca.Issuer.CommonName).On(subject)
	case ca.MaxPathLenZero:
		return upgrade.Invalidf(ReasonNotRotatable, "the CA's path length of 0 forbids a cross certificate").On(subject)
	}
	for _, name := range caFiles {
		otherPath := path.Join(l.certificatesDir, name) + ".crt"
		if holdsCA, err := l.holdsCA(ctx, otherPath, ca); err != nil {
			return err
		} else if holdsCA && otherPath != subject {
			return upgrade.Invalidf(ReasonNotRotatable, "%s holds the same CA", otherPath).On(subject)
		}
	}
	return nil
}

// checkSigner rejects a controller-manager that would keep signing with a copy of the current CA.
func (l caLayout) checkSigner(ctx context.Context, current pki.Issuer) error {
	for name, value := range l.flags[controllerManager] {
		if match := signerFlagPattern.FindStringSubmatch(name); match == nil || match[1] != "cert" || path.Clean(value) == l.caPath+".crt" {
			continue
		}
		if holdsCA, err := l.holdsCA(ctx, value, current.Certificate); err != nil {
			return err
		} else if holdsCA {
			return upgrade.Invalidf(ReasonNotRotatable, "--%s of %s is %s, a copy of the CA", name, controllerManager, value).
				WithHint("point the signer's flags at ca.crt and ca.key")
		}
	}
	return nil
}

func (l caLayout) holdsCA(ctx context.Context, bundlePath string, ca *x509.Certificate) (bool, error) {
	if !path.IsAbs(bundlePath) {
		return false, nil
	}
	content, err := readOptionalFile(ctx, l.Host, bundlePath)
	bundle, _ := certutil.ParseCertsPEM(content)
	return slices.ContainsFunc(bundle, isSameCA(ca)), err
}

// checkStackedEtcd rejects an etcd cluster with a member outside the control-plane nodes, which would lose its peers.
func (r Rotation) checkStackedEtcd(ctx context.Context) error {
	observed, err := kubeadm.ObserveControlPlane(ctx, r.ControlPlanes[0])
	if err != nil {
		return err
	}
	client, err := etcdutil.New(observed.Etcd)
	if err != nil {
		return err
	}
	health, err := etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{})
	if err == nil && len(health.Members) > len(r.ControlPlanes) {
		return upgrade.Invalidf(ReasonNotRotatable, "etcd has %d members, but there are %d control-plane nodes",
			len(health.Members), len(r.ControlPlanes)).WithHint("remove the members that are not on a control-plane node")
	}
	return err
}
