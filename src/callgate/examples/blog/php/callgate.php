<?php
// All that a PHP application needs to talk to callgate. Copy it into yours.

declare(strict_types=1);

/** Sends signed requests to the HTTP service. */
final class Callgate
{
    public function __construct(private string $url, private string $keyId, private string $secret)
    {
    }

    /** $target is the path from /v1 on, with its query. Throws a RuntimeException whose code is the HTTP status. */
    public function request(string $method, string $target, ?array $data = null, string $idempotencyKey = ''): array
    {
        $body = $data === null ? '' : json_encode($data, JSON_THROW_ON_ERROR | JSON_INVALID_UTF8_SUBSTITUTE);
        $timestamp = (string) time();
        $nonce = bin2hex(random_bytes(16));
        $signed = implode("\n", [$method, $target, $timestamp, $nonce, $idempotencyKey, $body]);
        $headers = [
            'Content-Type: application/json',
            "Callgate-Key: $this->keyId",
            "Callgate-Timestamp: $timestamp",
            "Callgate-Nonce: $nonce",
            'Callgate-Signature: ' . hash_hmac('sha256', $signed, $this->secret),
        ];
        if ($idempotencyKey !== '') {
            $headers[] = "Idempotency-Key: $idempotencyKey";
        }

        $curl = curl_init(rtrim($this->url, '/') . $target);
        curl_setopt_array($curl, [
            CURLOPT_CUSTOMREQUEST => $method,
            CURLOPT_HTTPHEADER => $headers,
            CURLOPT_RETURNTRANSFER => true,
            CURLOPT_CONNECTTIMEOUT => 5,
            CURLOPT_TIMEOUT => 330,
        ]);
        if ($data !== null) {
            curl_setopt($curl, CURLOPT_POSTFIELDS, $body);
        }
        $text = curl_exec($curl);
        if ($text === false) {
            throw new RuntimeException('callgate did not answer: ' . curl_error($curl));
        }
        $status = curl_getinfo($curl, CURLINFO_RESPONSE_CODE);
        $answer = json_decode($text, true);
        if ($status >= 300 || !is_array($answer)) {
            throw new RuntimeException("callgate answered $status: " . ($answer['detail'] ?? 'no JSON'), $status);
        }
        return $answer;
    }
}

/** Whether this request came from callgate in the last five minutes, by its Standard Webhooks signature. */
function is_from_callgate(string $body, string $secret): bool
{
    $id = $_SERVER['HTTP_WEBHOOK_ID'] ?? '';
    $timestamp = $_SERVER['HTTP_WEBHOOK_TIMESTAMP'] ?? '';
    $key = base64_decode(preg_replace('/^whsec_/', '', $secret), true);
    if (!$key || !ctype_digit($timestamp) || abs(time() - (int) $timestamp) > 300) {
        return false;
    }
    $expected = 'v1,' . base64_encode(hash_hmac('sha256', "$id.$timestamp.$body", $key, true));
    // There are several signatures while a secret is being replaced.
    foreach (explode(' ', $_SERVER['HTTP_WEBHOOK_SIGNATURE'] ?? '') as $signature) {
        if (hash_equals($expected, $signature)) {
            return true;
        }
    }
    return false;
}

function setting(string $name): string
{
    return getenv($name) ?: throw new LogicException("Set the environment variable $name.");
}
