package rotate

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// rawPageSize keeps a page of Secrets, which have up to 1 MiB each, within the timeout of one request.
const rawPageSize = "200"

// scannedCollections holds the API paths of the kinds that can embed a certificate or a trusted CA.
var scannedCollections = map[string]string{
	"Secret": "/api/v1/secrets", "ConfigMap": "/api/v1/configmaps", "APIService": apiServicesPath,
	"CustomResourceDefinition":       "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
	"MutatingWebhookConfiguration":   "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
	"ValidatingWebhookConfiguration": "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
}

// scannedExtensions are those of the files that are searched. A backup such as admin.conf.bak has another.
var scannedExtensions = []string{".crt", ".pem", ".conf", ".kubeconfig"}

var (
	// pemPattern also matches a certificate that is indented in YAML, or escaped in JSON.
	pemPattern = regexp.MustCompile(`-----BEGIN CERTIFICATE-----([^-]+)-----END`)
	// encodedPEMPattern matches the base64 encoding of text that starts with "-----BEGIN", as in a kubeconfig.
	encodedPEMPattern = regexp.MustCompile(`LS0tLS1CRUdJTi[A-Za-z0-9+/]+=*`)
	spacePattern      = regexp.MustCompile(`\s|\\[rn]`)
)

// findCertificates returns the certificates that appear anywhere in text.
func findCertificates(text string) (certificates []*x509.Certificate) {
	for _, match := range pemPattern.FindAllStringSubmatch(text, -1) {
		der, _ := base64.StdEncoding.DecodeString(spacePattern.ReplaceAllString(match[1], ""))
		if certificate, err := x509.ParseCertificate(der); err == nil {
			certificates = append(certificates, certificate)
		}
	}
	for _, match := range encodedPEMPattern.FindAllString(text, -1) {
		decoded, _ := base64.StdEncoding.DecodeString(match)
		certificates = append(certificates, findCertificates(string(decoded))...)
	}
	return certificates
}

// isNeededBy reports whether text has a valid certificate of the retiring CA, or trusts that CA and not the target.
func (a authority) isNeededBy(text string, now time.Time) bool {
	certificates := findCertificates(text)
	isRetiring, isTarget := isSameCA(a.retiring.Certificate), isSameCA(a.target.Certificate)
	return slices.ContainsFunc(certificates, isRetiring) && !slices.ContainsFunc(certificates, isTarget) ||
		slices.ContainsFunc(certificates, func(c *x509.Certificate) bool {
			return !isRetiring(c) && !isTarget(c) && c.NotAfter.After(now) && a.retiring.HasIssued(c)
		})
}

// checkDependents rejects the phase while a file or object that the rotation does not manage needs the retiring CA.
func (r Rotation) checkDependents(ctx context.Context, a authority) error {
	names, objectsErr := r.listDependentObjects(ctx, a)
	var mu sync.Mutex
	err := forEachMachine(r.listMachines(), func(m kubeadm.Machine) error {
		l, err := r.observeLayout(ctx, m, a.credential)
		if err != nil {
			return err
		}
		paths, err := l.listDependentFiles(ctx, a)
		mu.Lock()
		defer mu.Unlock()
		for _, filePath := range paths {
			names = append(names, l.Name+":"+filePath)
		}
		return err
	})
	if err := errors.Join(objectsErr, err); err != nil || len(names) == 0 {
		return err
	}
	return upgrade.Invalidf(ReasonCredentialInUse, "the CA %q is still needed by %s",
		a.retiring.Certificate.Subject.CommonName, kubeutil.JoinNames(names, maxListedNames)).
		WithHint("reissue or remove each, and restart its consumers; annotate an object that is not in use with " + ignoreAnnotation + "=true")
}

func (r Rotation) listDependentObjects(ctx context.Context, a authority) (names []string, err error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	for kind, collectionPath := range scannedCollections {
		err = errors.Join(err, forEachRawObject(ctx, client, collectionPath, func(raw json.RawMessage) error {
			metadata, text, err := extractText(kind, raw)
			if metadata.Annotations[ignoreAnnotation] != "true" && a.isNeededBy(text, time.Now()) {
				names = append(names, kind+" "+path.Join(metadata.Namespace, metadata.Name))
			}
			return err
		}))
	}
	return names, err
}

// extractText returns an object's content without its metadata, whose last-applied-configuration can be outdated.
func extractText(kind string, raw json.RawMessage) (metav1.ObjectMeta, string, error) {
	var object struct {
		Metadata       metav1.ObjectMeta
		Data           map[string]string
		Spec, Webhooks json.RawMessage
	}
	if json.Unmarshal(raw, &object) != nil { // The parser could quote a Secret.
		return object.Metadata, "", fmt.Errorf("the apiserver returned an invalid %s", kind)
	}
	parts := []string{string(object.Spec), string(object.Webhooks)}
	for _, value := range object.Data {
		if kind == "Secret" {
			decoded, _ := base64.StdEncoding.DecodeString(value)
			value = string(decoded)
		}
		parts = append(parts, value)
	}
	return object.Metadata, strings.Join(parts, "\n"), nil
}

// forEachRawObject calls visit with the JSON of each item of a collection. It needs no typed client for the kind.
func forEachRawObject(ctx context.Context, client kubernetes.Interface, collectionPath string, visit func(json.RawMessage) error) error {
	for continueToken := ""; ; {
		body, err := client.CoreV1().RESTClient().Get().AbsPath(collectionPath).SetHeader("Accept", "application/json").
			Param("limit", rawPageSize).Param("continue", continueToken).DoRaw(ctx)
		var page struct {
			Metadata metav1.ListMeta
			Items    []json.RawMessage
		}
		if err == nil {
			err = json.Unmarshal(body, &page)
		}
		for _, item := range page.Items {
			err = errors.Join(err, visit(item))
		}
		if err != nil {
			return fmt.Errorf("list %s: %w", collectionPath, err)
		}
		if continueToken = page.Metadata.Continue; continueToken == "" {
			return nil
		}
	}
}

// listDependentFiles searches kubeadm's directories, and the files that the static pods' flags name.
func (l caLayout) listDependentFiles(ctx context.Context, a authority) (dependents []string, err error) {
	var paths []string
	for _, flags := range l.flags {
		paths = slices.AppendSeq(paths, maps.Values(flags))
	}
	certificatesDir := cmp.Or(l.certificatesDir, path.Join(kubernetesDir, "pki"))
	for _, directory := range []string{kubernetesDir, certificatesDir, path.Join(certificatesDir, "etcd")} {
		files, err := l.Host.ReadDir(ctx, directory)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, file := range files {
			if file.Mode.IsRegular() && file.Size <= pki.MaxFileSize {
				paths = append(paths, path.Join(directory, file.Name))
			}
		}
	}
	managed := slices.Concat(l.bundlePaths, l.leafPaths, []string{l.getSignerPath()})
	for _, filePath := range slices.Compact(slices.Sorted(slices.Values(paths))) {
		if !path.IsAbs(filePath) || !slices.Contains(scannedExtensions, path.Ext(filePath)) || slices.Contains(managed, filePath) {
			continue
		}
		content, err := readOptionalFile(ctx, l.Host, filePath)
		if err != nil {
			return nil, err
		}
		if a.isNeededBy(string(content), time.Now()) {
			dependents = append(dependents, filePath)
		}
	}
	return dependents, nil
}
