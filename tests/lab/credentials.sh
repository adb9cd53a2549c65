# shellcheck shell=bash
# Throwaway certificates and kubeconfigs, made afresh for each lab.

new_cert() { # NAME SUBJECT [SAN]
    local pki=$STATE/pki
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
        -CA "$pki/ca.crt" -CAkey "$pki/ca.key" -addext basicConstraints=CA:FALSE \
        ${3:+-addext "subjectAltName=$3"} -keyout "$pki/$1.key" -out "$pki/$1.crt" 2>/dev/null
}

new_kubeconfig() { # NAME SUBJECT; prints the kubeconfig
    new_cert "$1" "$2"
    cat <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters:
- name: lab
  cluster:
    server: https://$API_IP:6443
    certificate-authority-data: $(base64 -w0 "$STATE/pki/ca.crt")
users:
- name: lab
  user:
    client-certificate-data: $(base64 -w0 "$STATE/pki/$1.crt")
    client-key-data: $(base64 -w0 "$STATE/pki/$1.key")
END
}

make_credentials() {
    local pki=$STATE/pki
    mkdir -p "$pki"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=lab-ca \
        -keyout "$pki/ca.key" -out "$pki/ca.crt" 2>/dev/null
    openssl ecparam -name prime256v1 -genkey -noout -out "$pki/sa.key"
    new_cert apiserver /CN=kube-apiserver "IP:$API_IP,IP:10.43.0.1,DNS:kubernetes.default.svc"
    (umask 077 && new_kubeconfig admin /O=system:masters/CN=admin >"$STATE/admin.conf")
}
