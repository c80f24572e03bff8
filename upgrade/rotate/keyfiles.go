package rotate

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// This file holds what the service-account key and the encryption key share: static pods read both only at startup.

// keyNode is one observation of a control-plane node.
type keyNode struct {
	kubeadm.Machine
	kubeadm.ControlPlane
}

func observeKeyNode(ctx context.Context, m kubeadm.Machine) (keyNode, error) {
	controlPlane, err := kubeadm.ObserveControlPlane(ctx, m)
	return keyNode{m, controlPlane}, err
}

// getPod returns the static pod of component, or an empty pod if the node has none.
func (n keyNode) getPod(component skew.Component) *corev1.Pod {
	file, err := n.Manifests.Find(string(component))
	if err != nil {
		return &corev1.Pod{}
	}
	return file.Manifest.Pod()
}

func (n keyNode) getFlag(component skew.Component, flag string) string {
	return podflags.Parse(n.getPod(component), string(component))[flag]
}

// keyFile is a file on a node, with its current content.
type keyFile struct {
	host    host.Host
	path    string
	content []byte
}

// readFlagFile reads the file that a flag of component names.
func (n keyNode) readFlagFile(ctx context.Context, component skew.Component, flag string) (keyFile, error) {
	value := n.getFlag(component, flag)
	hostPath := resolveHostPath(n.getPod(component), component, value)
	if hostPath == "" {
		return keyFile{}, upgrade.BadInput("--%s of %s must name a file in a hostPath volume, got %q", flag, component, value)
	}
	content, err := host.ReadFile(ctx, n.Host, hostPath, pki.MaxFileSize)
	if err != nil && host.Answered(err) {
		err = upgrade.BadInput("read --%s of %s: %w", flag, component, err)
	}
	return keyFile{n.Host, hostPath, content}, err
}

// resolveHostPath returns the node's path of a path in the component's container, or "" if it is in no hostPath volume.
func resolveHostPath(pod *corev1.Pod, component skew.Component, containerPath string) (hostPath string) {
	longestMatch := 0
	for _, mount := range podflags.FindContainer(pod, string(component)).VolumeMounts {
		mountPath := path.Clean(mount.MountPath)
		suffix, isInside := strings.CutPrefix(path.Clean(containerPath)+"/", mountPath+"/")
		if !isInside || len(mountPath) < longestMatch {
			continue
		}
		longestMatch, hostPath = len(mountPath), ""
		for _, volume := range pod.Spec.Volumes {
			if volume.Name == mount.Name && volume.HostPath != nil {
				hostPath = path.Join(volume.HostPath.Path, mount.SubPath, suffix)
			}
		}
	}
	return hostPath
}

// listChanges returns the change that replaces the file's content, or none if the content is equal.
func (f keyFile) listChanges(content []byte) []change {
	if bytes.Equal(f.content, content) {
		return nil
	}
	return []change{{f.path, func(ctx context.Context) error {
		return pki.PublishFiles(ctx, f.host, []pki.File{{Path: f.path, Previous: f.content, Content: content}})
	}}}
}

// newKeyFileStep returns a step that converges the files of all control-plane nodes, given the record's data.
func (r Rotation) newKeyFileStep(
	name string, credential Credential, listChanges func(context.Context, keyNode, map[string]string) ([]change, error),
) upgrade.Step {
	return newConvergeStep(name, func(ctx context.Context) ([]change, error) {
		record, err := r.loadRecord(ctx, credential)
		if err != nil {
			return nil, err
		}
		return collectChanges(r.ControlPlanes, func(m kubeadm.Machine) ([]change, error) {
			n, err := observeKeyNode(ctx, m)
			if err != nil {
				return nil, err
			}
			return listChanges(ctx, n, record.Data)
		})
	})
}

// newAPIServerPass returns the steps that restart each apiserver in turn, as build describes it.
func (r Rotation) newAPIServerPass(name string, build func(kubeadm.Machine) kubeadm.Restart) []upgrade.Step {
	return r.PassSteps(kubeadm.Pass{Name: name, KeepLeader: true, Commit: true, ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
		restart := build(m)
		restart.Pods = []skew.Component{skew.APIServer}
		return r.RestartSteps(m, restart)
	}})
}

// fetchMetric returns the labels and the value of the first sample of a metric of the node's apiserver, or "".
func (n keyNode) fetchMetric(ctx context.Context, name string) (string, error) {
	body, err := n.Client.CoreV1().RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
	if err != nil {
		return "", fmt.Errorf("read /metrics: %w", err)
	}
	for line := range bytes.Lines(body) {
		if sample, isMatch := bytes.CutPrefix(line, []byte(name)); isMatch && bytes.IndexAny(sample, " {") == 0 {
			return string(sample), nil
		}
	}
	return "", nil
}
